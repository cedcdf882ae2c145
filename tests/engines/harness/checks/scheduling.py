"""Seeded workloads for an engine's real scheduler, and the rules that its steps must keep.

An engine's own tests put a `Rig` around its scheduler, with no model, and call `run_workload`.
"""

import random
from collections import Counter
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Scheduled:
    """One sequence's part of a step."""

    request: int
    cached: int  # tokens that attention reads from the cache
    new: int  # tokens that this step computes

    @property
    def is_cached_prefill(self):
        return self.cached > 0 and self.new > 1


@dataclass(frozen=True)
class Capacity:
    """What the scheduler was configured with. Prefix caching is on."""

    block_size: int = 16
    cache_tokens: int = 384
    step_tokens: int = 96
    step_sequences: int = 4


class Rig(Protocol):
    def add(self, request: int, prompt: list[int], max_tokens: int) -> None: ...

    def step(self) -> list[Scheduled]:
        """Schedule once, then act as if the model had run and each sampled token were SAMPLED."""

    def unfinished(self) -> int: ...


SAMPLED = 7


def run_workload(rig: Rig, capacity: Capacity, seed: int, isolated: bool = True) -> Counter:
    """Check every step of one workload, and count the kinds of step that it had.

    With `isolated=False` a cached prefill may share its step, which is counted as "mixed".
    """
    arrivals = _arrivals(random.Random(seed), capacity)
    requests, computed, kinds = [], {}, Counter()
    for tick in range(5000):
        while arrivals and arrivals[0][0] <= tick:
            _, prompt, max_tokens = arrivals.pop(0)
            rig.add(len(requests), prompt, max_tokens)
            requests.append((prompt, max_tokens))
        if not rig.unfinished():
            if not arrivals:
                break
            continue
        step = rig.step()
        _check_limits(step, capacity, seed)
        if len(step) > 1 and any(part.is_cached_prefill for part in step):
            assert not isolated, f"seed {seed}: a prefill that reads the cache shares a step: {step}"
            kinds["mixed"] += 1
        kinds["fresh prefills together"] += sum(part.cached == 0 for part in step) > 1
        for part in step:
            kinds[_kind(part, computed.get(part.request))] += 1
            computed[part.request] = part.cached + part.new
    assert not rig.unfinished(), f"seed {seed}: {rig.unfinished()} requests starve"
    for request, (prompt, max_tokens) in enumerate(requests):
        assert computed.get(request, 0) >= len(prompt) + max_tokens - 1, f"seed {seed}: {request} was cut"
    return kinds


def check_isolation(make_rig, capacity: Capacity, seeds=range(30)) -> None:
    """`make_rig(capacity)` has the patch on: all rules hold, in workloads that put each to the test."""
    kinds = sum((run_workload(make_rig(capacity), capacity, seed) for seed in seeds), Counter())
    for kind in ("prefix hit", "later chunk", "resumed", "fresh prefills together"):
        assert kinds[kind], f"no workload had: {kind} ({dict(kinds)})"


def check_mixing(make_rig, capacity: Capacity, seeds=range(30)) -> None:
    """`make_rig(capacity)` has the patch off: the same workloads must break the rule."""
    assert any(run_workload(make_rig(capacity), capacity, seed, isolated=False)["mixed"] for seed in seeds)


def _check_limits(step, capacity, seed):
    assert len({part.request for part in step}) == len(step), f"seed {seed}: scheduled twice: {step}"
    assert len(step) <= capacity.step_sequences, f"seed {seed}: too many sequences: {step}"
    assert sum(part.new for part in step) <= capacity.step_tokens, f"seed {seed}: too many tokens: {step}"


def _kind(part, computed_before):
    if computed_before is None:
        return "prefix hit" if part.cached else "fresh"
    if part.cached < computed_before:
        return "resumed"
    return "later chunk" if part.new > 1 else "decode"


def _arrivals(rng, capacity):
    """Returns (step, prompt, max_tokens) for fresh prompts, shared prefixes, chat turns and long prompts."""

    def tokens(least, most):
        return [rng.randrange(10, 400) for _ in range(rng.randint(least, most))]

    block, longest = capacity.block_size, capacity.cache_tokens // 2
    arrivals, tick = [], 0
    for _ in range(rng.randint(8, 20)):
        tick += rng.choice([0, 0, 0, 1, 5, 30])
        kind = rng.choice(["fresh", "fresh", "shared", "turn", "long"]) if arrivals else "fresh"
        if kind == "fresh":
            prompt = tokens(2, 3 * block)
        elif kind == "long":
            prompt = tokens(capacity.step_tokens + 2, 2 * capacity.step_tokens)
        else:
            _, earlier, answered = rng.choice(arrivals[-3:])
            prompt = earlier + ([SAMPLED] * answered if kind == "turn" else []) + tokens(2, block)
        arrivals.append((tick, prompt[:longest], rng.choice([1, 3, block, 4 * block])))
    return arrivals
