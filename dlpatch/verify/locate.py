"""Finds the first decoder layer whose output differs from transformers'.

An engine's rows come in the order of its steps, among those of warm-ups, padding and rejected drafts. So
each position is paired with the row that is most like it, which needs no knowledge of the scheduler.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dlpatch.verify.judge import judge_scale
from dlpatch.verify.records import Answer, EngineRun, Expected, Reference, Scores
from dlpatch.verify.tolerance import Array

__all__ = ["LayerDifference", "first_different_layer"]

_PROMPT_POSITIONS = 32
_FEWEST_POSITIONS = 4
# A layer differs if its typical error, or its worst, is this many times that of transformers' own rounding.
_TIMES_OWN_MEDIAN, _TIMES_OWN_WORST = 2.5, 5
# float32 angles of late positions differ by this much between honest implementations.
_SMALLEST_ERROR = 5e-5
_HUGE = 1e30


@dataclass(frozen=True)
class LayerDifference:
    layer: int
    #: How it differs, as a phrase.
    detail: str


@dataclass(frozen=True)
class _Span:
    """Some positions of one answer. Arrays are [layers, positions, width], in shares of the right output."""

    title: str
    errors: Array
    own_errors: Array
    effects: dict[str, Array]


def first_different_layer(run: EngineRun, reference: Reference, rows: Array) -> LayerDifference | None:
    """`rows` is [layers, rows, 2, width], the engine's sketches in any order."""
    rows = np.nan_to_num(rows.astype(np.float64), nan=_HUGE, posinf=_HUGE, neginf=-_HUGE)
    rows = rows[:, :, _convention(rows, _layers(reference.expected[run.situations[0].name][0].exact))]
    spans = [
        span
        for situation in run.situations
        for answer, expected in zip(situation.answers, reference.expected[situation.name], strict=True)
        for span in _spans(situation.name, answer, expected, rows)
    ]
    # A single position is weak evidence, since rounding may have sent its token to another expert.
    for checks in ((_most_positions, _attention_scale), (_one_position,)):
        for layer in range(len(rows)):
            for check in checks:
                if detail := check(spans, layer):
                    return LayerDifference(layer, detail)
    return None


def _layers(scores: Scores) -> Array:
    assert scores.layers is not None
    return scores.layers.astype(np.float64)


def _convention(rows: Array, wanted: Array) -> int:
    """Tells whether the layers' outputs lack the residual. Some models return it, but have added it too."""
    return min((0, 1), key=lambda which: _distances(rows[:, :, which], wanted).min(axis=1).sum())


def _distances(rows: Array, wanted: Array) -> Array:
    """Returns [wanted, rows]. Logarithms let the layers that are right outweigh those that are wrong."""
    total = np.zeros((wanted.shape[1], rows.shape[1]))
    for theirs, ours in zip(wanted, rows, strict=True):
        sizes = np.square(theirs).sum(axis=1, keepdims=True)
        squares = sizes + np.square(ours).sum(axis=1) - 2 * theirs @ ours.T
        total += np.log(np.clip(squares / sizes, 1e-14, 1))
    return total


def _spans(name: str, answer: Answer, expected: Expected, rows: Array) -> Iterator[_Span]:
    exact, length = _layers(expected.exact), len(answer.prompt)
    in_prompt = np.unique(np.linspace(0, length - 1, _PROMPT_POSITIONS).round().astype(int))
    for phase, positions in (("prefill", in_prompt), ("decode", np.arange(length, exact.shape[1]))):
        if len(positions) < _FEWEST_POSITIONS:
            continue
        wanted = exact[:, positions]
        sizes = np.linalg.norm(wanted, axis=2, keepdims=True)
        yield _Span(
            f"{phase} ({name})",
            (rows[:, _distances(rows, wanted).argmin(axis=1)] - wanted) / sizes,
            np.nan_to_num((_layers(expected.rounded)[:, positions] - wanted) / sizes, posinf=0, neginf=0),
            {key: (_layers(one)[:, positions] - wanted) / sizes for key, one in expected.scaled.items()},
        )


def _sizes(errors: Array, layer: int) -> Array:
    sizes: Array = np.linalg.norm(errors[layer], axis=1)
    return sizes


def _own_sizes(spans: list[_Span], layer: int) -> Array:
    return np.concatenate([_sizes(span.own_errors, layer) for span in spans])


def _most_positions(spans: list[_Span], layer: int) -> str | None:
    usual = np.median(_own_sizes(spans, layer))
    for span in spans:
        error = np.median(_sizes(span.errors, layer))
        own = max(usual, np.median(_sizes(span.own_errors, layer)))
        if error > max(_TIMES_OWN_MEDIAN * own, _SMALLEST_ERROR):
            return _off_by(error, own, span.title)
    return None


def _attention_scale(spans: list[_Span], layer: int) -> str | None:
    spans = [span for span in spans if span.effects]
    groups = np.concatenate([np.full(span.errors[layer].size, index) for index, span in enumerate(spans)])
    result = judge_scale(
        np.concatenate([span.errors[layer].ravel() for span in spans]),
        np.concatenate([span.own_errors[layer].ravel() for span in spans]),
        {
            key: np.concatenate([span.effects[key][layer].ravel() for span in spans])
            for key in spans[0].effects
        },
        groups,
    )
    return f"its output fits an attention scale {result.error:+.1%} off" if result.is_wrong else None


def _one_position(spans: list[_Span], layer: int) -> str | None:
    own = _own_sizes(spans, layer).max()
    for span in spans:
        if (error := _sizes(span.errors, layer).max()) > _TIMES_OWN_WORST * max(own, _SMALLEST_ERROR):
            return _off_by(error, own, f"a few positions of {span.title}")
    return None


def _off_by(error: float, own: float, where: str) -> str:
    if error > _HUGE**0.5:
        return f"its output is not finite in {where}"
    return f"its output is {100 * error:.3g}% off in {where}, where rounding explains {100 * own:.2g}%"
