"""The rule that decides which requests share a step. The engine suite holds vLLM's real scheduler to it."""

from dataclasses import dataclass

import pytest

from dlpatch.engines.vllm.isolation import isolating

CHUNK = 4


@dataclass(eq=False)
class Request:
    name: str
    num_tokens: int
    num_computed_tokens: int = 0
    prefix_hit: int = 0
    next_decode_eligible_step: int = 0


class Manager:
    def allocate_slots(self, request, num_new_tokens, num_new_computed_tokens=0):
        return "blocks"


class Queues:
    """Running and waiting requests, which are offered to the rule in that order."""

    def __init__(self, running=(), waiting=()):
        self.running, self.waiting = list(running), list(waiting)
        self.current_step = 0
        self.kv_cache_manager = Manager()

    def step(self):
        """Returns the names of the step's requests."""
        with isolating(self):
            self.current_step += 1
            eligible = [r for r in self.running if r.next_decode_eligible_step <= self.current_step]
            scheduled = [request for request in eligible if self._allocate(request)]
            while self.waiting and self._allocate(self.waiting[0]):
                scheduled.append(self.waiting[0])
                self.running.append(self.waiting.pop(0))
        return "".join(request.name for request in scheduled)

    def _allocate(self, request):
        count = min(request.num_tokens - request.num_computed_tokens - request.prefix_hit, CHUNK)
        if self.kv_cache_manager.allocate_slots(request, count, request.prefix_hit) is None:
            return False
        request.num_computed_tokens += request.prefix_hit + count
        request.prefix_hit = 0
        request.num_tokens = max(request.num_tokens, request.num_computed_tokens + 1)
        return True


def decode(name):
    return Request(name, num_tokens=9, num_computed_tokens=8)


@pytest.mark.parametrize(
    ("running", "waiting", "steps"),
    [
        ([decode("d")], [Request("a", 3), Request("b", 4)], ["dab", "dab"]),
        ([decode("d")], [Request("h", 10, prefix_hit=8), Request("a", 3)], ["d", "h", "dha"]),
        ([decode("d")], [Request("h", 9, prefix_hit=8)], ["dh"]),
        ([decode("d")], [Request("p", 12)], ["dp", "d", "p", "d", "p", "dp"]),
        ([], [Request("p", 12), Request("q", 8)], ["pq", "p", "p", "p", "q", "pq"]),
    ],
    ids=[
        "fresh prefills share a step",
        "a prefix hit runs alone in the next step",
        "a hit that leaves one token is a decode",
        "later chunks alternate with decodes",
        "chunks without decodes run one after another",
    ],
)
def test_steps(running, waiting, steps):
    queues = Queues(running, waiting)
    assert [queues.step() for _ in steps] == steps


def test_the_cache_manager_gets_its_method_back_after_an_error():
    queues = Queues()
    with pytest.raises(ZeroDivisionError), isolating(queues):
        raise ZeroDivisionError
    assert queues.kv_cache_manager.allocate_slots.__func__ is Manager.allocate_slots
