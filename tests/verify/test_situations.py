"""Each situation is reported as the steps show it. A scripted scheduler writes the steps."""

import pytest

from dlpatch.errors import ConfigurationError
from dlpatch.verify.engine.notes import Notes
from dlpatch.verify.engine.situations import Situations
from dlpatch.verify.engine.text import Text
from dlpatch.verify.records import Answer


class Scheduler:
    def __init__(self, notes, context_length=32768, batches=True, block=16, replays=True):
        self.notes, self.context_length = notes, context_length
        self.batches, self.block, self.replays = batches, block, replays
        self.seen = []

    def generate(self, requests):
        for prompt, count in requests:
            assert prompt and len(prompt) + count < self.context_length
            cached = max((self._shared(prompt[:-1], other) for other in self.seen), default=0)
            for start in range(cached, len(prompt), 128):
                self.notes.write("steps", [(start, min(128, len(prompt) - start))])
            self.seen.append(prompt)
        self.notes.write("steps", [(len(prompt), 1) for prompt, _ in requests][: None if self.batches else 1])
        if self.replays:
            self.notes.write("replays", len(requests))
        return [Answer.from_rows(prompt, [0], [{0: 0.0}]) for prompt, _ in requests]

    def _shared(self, prompt, other):
        equal = next((i for i, (a, b) in enumerate(zip(prompt, other, strict=False)) if a != b), 0)
        return equal // self.block * self.block


@pytest.fixture
def situations(tmp_path):
    def run(window=None, has_graphs=True, fallback=None, **options):
        notes = Notes(tmp_path)
        notes.write("model", {"has_graphs": has_graphs})
        if fallback:
            notes.write("fallbacks", fallback)
        text = Text(range(1, 100_000), start=[0])
        return {one.name: one for one in Situations(Scheduler(notes, **options), notes, text, window)}

    return run


def test_every_situation_happens_in_an_engine_that_has_it(situations):
    assert {name: (one.happened, one.detail) for name, one in situations().items()} == {
        "short prompt": (True, "7 tokens"),
        "long prompt": (True, "2200 tokens in 18 chunks"),
        "batch": (True, "up to 8 sequences in a step"),
        "cached prefix": (True, "288 of 300 shared tokens came from the cache"),
        "decode graphs": (True, "1 steps were replayed"),
    }


@pytest.mark.parametrize(
    ("options", "name", "why"),
    [
        ({"batches": False}, "batch", "one sequence at a time"),
        # The later chunks of a prompt read the cache too, which is no hit.
        ({"block": 1000}, "cached prefix", "computed the prefix again"),
        ({"replays": False}, "decode graphs", "options"),
        ({"replays": False, "has_graphs": False}, "decode graphs", "no graphs"),
        (
            {"replays": False, "fallback": ("decode_graph", "it reads the host")},
            "decode graphs",
            "reads the host",
        ),
    ],
)
def test_a_situation_that_did_not_arise_says_why(situations, options, name, why):
    (absent,) = [one for one in situations(**options).values() if not one.happened]
    assert absent.name == name and why in absent.detail and absent.answers


@pytest.mark.parametrize(("window", "detail"), [(4096, "4296 tokens"), (48, "beyond"), (32768, "within")])
def test_the_long_prompt_leaves_the_window_if_it_can(situations, window, detail):
    assert detail in situations(window=window)["long prompt"].detail


def test_prompts_fit_a_short_context_and_one_too_short_is_refused(situations):
    assert "all that the context holds" in situations(context_length=64)["long prompt"].detail
    with pytest.raises(ConfigurationError, match="takes 63 tokens"):
        situations(context_length=63)
