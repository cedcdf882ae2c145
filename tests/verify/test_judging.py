"""The verdict and the first layer that differs, on made-up runs with known faults."""

import json

import numpy as np
import pytest

from dlpatch.verify import report
from dlpatch.verify.judge import judge
from dlpatch.verify.locate import first_different_layer
from dlpatch.verify.records import Answer, EngineRun, Expected, Reference, Scores, Situation
from dlpatch.verify.sketches import WIDTH

LAYERS, PROMPT, STEPS, CANDIDATES = 4, 20, 60, 20
POSITIONS = PROMPT + STEPS - 1


class World:
    """Two situations of two answers each, in which rounding is larger than what a wrong scale does."""

    def __init__(self, rounding=0.05):
        self.normal, self.rounding = np.random.RandomState(0).normal, rounding
        self.expected = {name: [self._expected(), self._expected()] for name in ("batch", "long prompt")}
        self.reference = Reference(self.expected, "bfloat16")

    def _expected(self):
        exact = Scores(
            self.normal(-5, 1, (STEPS, CANDIDATES)),
            np.zeros(STEPS),
            self.normal(0, 1, (LAYERS, POSITIONS, WIDTH)),
        )
        scaled = {phase: self._moved(exact, 0.03, 0.005) for phase in ("prefill", "decode")}
        return Expected(exact, self._moved(exact, self.rounding, 0.01), scaled)

    def _moved(self, scores, logprobs, layers):
        return Scores(
            self.normal(scores.logprobs, logprobs), scores.shortfalls, self.normal(scores.layers, layers)
        )

    def run(self, fault=lambda name, expected: 0):
        def answer(name, expected):
            logprobs = self.normal(expected.exact.logprobs, self.rounding) + fault(name, expected)
            return Answer([0] * PROMPT, np.zeros((STEPS, CANDIDATES), int), logprobs)

        situations = [
            Situation(name, [answer(name, e) for e in group], True, "")
            for name, group in self.expected.items()
        ]
        return EngineRun(situations, "bfloat16", {}, [])

    def locate(self, spoil=lambda layers, expected: None, which=1):
        """The engine's rows are shuffled among others, and one of their two forms is the output."""
        parts = [self.normal(0, 1, (LAYERS, 30, WIDTH))]
        for expected in (one for group in self.expected.values() for one in group):
            parts.append(self.normal(expected.exact.layers, 0.01))
            spoil(parts[-1], expected)
        outputs = np.concatenate(parts, axis=1)
        rows = self.normal(0, 1, (*outputs.shape[:2], 2, WIDTH))
        rows[:, :, which] = outputs[:, np.random.RandomState(1).permutation(outputs.shape[1])]
        return first_different_layer(self.run(), self.reference, rows)


def effect(expected, phases, field="logprobs"):
    return sum(getattr(expected.scaled[phase], field) - getattr(expected.exact, field) for phase in phases)


@pytest.mark.parametrize("rounding", [0.05, 0.2])
def test_as_much_rounding_as_transformers_has_is_right(rounding):
    world = World(rounding)
    assert judge(world.run(), world.reference).passed


@pytest.mark.parametrize("phases", [["prefill", "decode"], ["prefill"], ["decode"]])
def test_a_wrong_scale_is_found_with_its_phase_although_every_bound_holds(phases):
    world = World()
    judgement = judge(world.run(lambda _, expected: effect(expected, phases)), world.reference)
    assert not judgement.passed and not any(result.problems for result in judgement.situations)
    assert judgement.scale.phase == " and ".join(phases)


@pytest.mark.parametrize("error", [0.3, np.nan])
def test_only_the_situation_that_is_wrong_fails(error):
    world = World()
    judgement = judge(world.run(lambda name, _: error if name == "long prompt" else 0), world.reference)
    assert [result.name for result in judgement.situations if result.problems] == ["long prompt"]


def test_a_wrong_token_fails_although_its_logprobs_are_right():
    world = World()
    world.expected["batch"][1].exact.shortfalls[7] = 2.0
    result, _ = judge(world.run(), world.reference).situations
    assert result.other_choices == 1 and "not transformers' choice" in result.problems[0]


@pytest.mark.parametrize("which", [0, 1])
def test_no_layer_of_a_right_run_differs(which):
    assert World().locate(which=which) is None


@pytest.mark.parametrize(
    ("positions", "change", "detail"),
    [
        (slice(None), 0.1, "off in prefill"),
        (slice(PROMPT, None), 0.1, "off in decode"),
        (slice(PROMPT + 5, PROMPT + 7), 0.5, "a few positions of decode"),
        (slice(None), np.nan, "not finite"),
    ],
)
def test_the_first_layer_that_differs_is_named(positions, change, detail):
    def spoil(layers, expected):
        layers[3:, positions] += change

    found = World().locate(spoil)
    assert found.layer == 3 and detail in found.detail


def test_a_layer_with_a_wrong_scale_is_named_although_rounding_is_larger():
    def spoil(layers, expected):
        layers[2:] += effect(expected, ["prefill", "decode"], "layers")[2:]

    found = World().locate(spoil)
    assert found.layer == 2 and "attention scale +" in found.detail


def test_an_answer_lists_the_chosen_token_first_and_marks_a_missing_logprob():
    answer = Answer.from_rows([1], [7, 9], [{5: -1.0, 7: -2.0, 6: -0.5}, {5: -3.0, 6: -4.0}])
    assert answer.candidates.tolist() == [[7, 6], [9, 5]]
    np.testing.assert_equal(answer.logprobs, [[-2.0, -0.5], [np.nan, -3.0]])


def test_json_has_no_number_that_is_not_finite():
    assert json.loads(report.as_json({"errors": [np.nan, np.inf, 1.5]})) == {"errors": [None, None, 1.5]}
