"""Decides whether an engine's answers are right."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dlpatch.verify.records import Answer, EngineRun, Expected, Reference, Situation
from dlpatch.verify.tolerance import Array, ScaleFit, Tolerance, fit_scale, tolerance_for

__all__ = ["Judgement", "ScaleResult", "SituationResult", "judge", "judge_scale"]

# Neighbouring steps read nearly the same cache, so they err together.
_STEPS_IN_A_GROUP = 8
_BOTH_PHASES = "prefill and decode"


@dataclass(frozen=True)
class SituationResult:
    """Its fields are keys of `--json`."""

    name: str
    happened: bool
    detail: str
    tokens: int
    #: Tokens that are not transformers' first choice, whether within the margin or not.
    other_choices: int
    median_error: float
    worst_error: float
    tolerance: Tolerance
    problems: list[str]


@dataclass(frozen=True)
class ScaleResult(ScaleFit):
    #: The steps whose attention has that error: "prefill", "decode" or "prefill and decode".
    phase: str


@dataclass(frozen=True)
class Judgement:
    situations: list[SituationResult]
    scale: ScaleResult

    @property
    def passed(self) -> bool:
        return not self.scale.is_wrong and not any(result.problems for result in self.situations)


def judge(run: EngineRun, reference: Reference) -> Judgement:
    every = [expected for group in reference.expected.values() for expected in group]
    tolerance = tolerance_for(reference.precision, reference.has_experts).widened(_own_errors(every))
    results = [_judge_situation(one, reference.expected[one.name], tolerance) for one in run.situations]
    pairs = [
        pair
        for situation in run.situations
        for pair in zip(situation.answers, reference.expected[situation.name], strict=True)
    ]
    return Judgement(results, _scale_of_logprobs([pair for pair in pairs if pair[1].scaled]))


def judge_scale(errors: Array, own_errors: Array, effects: Mapping[str, Array], groups: Array) -> ScaleResult:
    """Fits the errors to a wrong attention scale, in both phases and in each, and returns the worst finding.

    Prefill and decode often have separate kernels, and one that is wrong would be lost in a fit of both.
    """
    effects = {_BOTH_PHASES: np.sum(list(effects.values()), axis=0), **effects}
    results = []
    for phase, effect in effects.items():
        fit, own = fit_scale(errors, effect, groups), fit_scale(own_errors, effect, groups)
        # Rounding can lean one way, above all that of int8 activations.
        lean = abs(own.error) if own.error * fit.error > 0 else 0.0
        results.append(ScaleResult(fit.error, fit.limit + lean, phase))
    wrong = [result for result in results if result.is_wrong]
    # The phase that explains the most is the one that is wrong.
    return max(wrong, key=lambda r: abs(r.error) * np.linalg.norm(effects[r.phase])) if wrong else results[0]


def _judge_situation(situation: Situation, expected: list[Expected], tolerance: Tolerance) -> SituationResult:
    # Errors grow with the context, so the median of all situations may be too tight for this one.
    tolerance = tolerance.widened(_own_errors(expected))
    errors = _errors(zip(situation.answers, expected, strict=True))
    shortfalls = _joined(one.exact.shortfalls for one in expected)
    problems = [tolerance.token_problem(shortfalls), tolerance.logprob_problem(errors)]
    return SituationResult(
        name=situation.name,
        happened=situation.happened,
        detail=situation.detail,
        tokens=len(shortfalls),
        other_choices=int(np.count_nonzero(shortfalls)),
        median_error=float(np.median(np.abs(errors))),
        worst_error=float(np.abs(errors).max()),
        tolerance=tolerance,
        problems=[problem for problem in problems if problem],
    )


def _scale_of_logprobs(pairs: Sequence[tuple[Answer, Expected]]) -> ScaleResult:
    expected = [one for _, one in pairs]
    effects = {
        phase: _joined(one.scaled[phase].logprobs - one.exact.logprobs for one in expected)
        for phase in expected[0].scaled
    }
    widths = [len(row) for answer, _ in pairs for row in answer.candidates]
    groups = np.repeat(np.arange(len(widths)) // _STEPS_IN_A_GROUP, widths)
    return judge_scale(_errors(pairs), _own_errors(expected), effects, groups)


def _errors(pairs: Iterable[tuple[Answer, Expected]]) -> Array:
    return _joined(answer.logprobs - expected.exact.logprobs for answer, expected in pairs)


def _own_errors(expected: Iterable[Expected]) -> Array:
    return _joined(one.rounded.logprobs - one.exact.logprobs for one in expected)


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays])
