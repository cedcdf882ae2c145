"""Defines "the same tokens", and how close logprobs must be, for `dlpatch verify` and for the tests.

Sums depend on the batch, so no engine repeats another's tokens bit for bit. Instead, transformers runs in
float32 on the engine's own tokens. They are the same tokens if none lies more than the margin below the best
of its step. So an answer that takes the other side of a near tie is still checked after it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "LARGEST_SCALE_ERROR",
    "TOLERANCES",
    "WRONG_SCALE",
    "Array",
    "ScaleFit",
    "Tolerance",
    "fit_scale",
    "shortfalls",
    "tolerance_for",
]

Array = NDArray[Any]

#: In bfloat16 a 2% error in the attention scale is no larger than rounding, but it has a direction.
WRONG_SCALE = 1.02
LARGEST_SCALE_ERROR = 0.01

# Rounding can send a token to another expert, which moves its logits far more than rounding does.
_REROUTED_SHARE = 0.08
# The logprobs of one or two tokens err together, so their median says no more than their worst.
_FEWEST_FOR_A_MEDIAN = 8
# How many times transformers' own error an engine may show. The worst of a sample varies more.
_TIMES_OWN_MEDIAN, _TIMES_OWN_WORST = 2, 3
_STANDARD_ERRORS = 4
_FIT_ROUNDS = 8


@dataclass(frozen=True)
class Tolerance:
    """How far an engine's answers may lie from those of transformers in float32."""

    #: How far a chosen token's logit may lie below the best.
    margin: float
    #: Of the errors of all reported logprobs.
    median: float
    #: Of the error of one logprob.
    worst: float
    #: The share of values that may exceed `margin` and `worst`.
    outliers: float = 0.0

    def widened(self, own_errors: ArrayLike) -> Tolerance:
        """Allows for a model on which transformers, in the engine's precision, has these logprob errors."""
        sizes = np.abs(own_errors)
        # A model that overflows float16 in transformers too excuses nothing.
        if not sizes.size or not np.isfinite(sizes).all():
            return self
        worst = _TIMES_OWN_WORST * float(np.quantile(sizes, 1 - self.outliers))
        return replace(
            self,
            margin=max(self.margin, worst),
            median=max(self.median, _TIMES_OWN_MEDIAN * float(np.median(sizes))),
            worst=max(self.worst, worst),
        )

    def token_problem(self, shortfalls: ArrayLike) -> str | None:
        """Returns None if tokens with these `shortfalls` are the same tokens, and else how they differ."""
        return self._beyond(shortfalls, self.margin, "tokens are not transformers' choice")

    def logprob_problem(self, errors: ArrayLike) -> str | None:
        """Returns None if logprobs with these errors are close enough, and else how they differ."""
        sizes = np.abs(errors)
        if problem := self._beyond(sizes, self.worst, "logprobs are not transformers'"):
            return problem
        if sizes.size >= _FEWEST_FOR_A_MEDIAN and (median := np.median(sizes)) > self.median:
            return f"the median logprob error is {median:.3g}, and {self.median:.3g} is allowed"
        return None

    def _beyond(self, values: ArrayLike, bound: float, what: str) -> str | None:
        sizes = np.abs(values).ravel()
        beyond = np.flatnonzero(~(sizes <= bound))
        if len(beyond) and not np.isfinite(sizes).all():
            return f"{np.count_nonzero(~np.isfinite(sizes))} of {len(sizes)} {what}: they are not finite"
        if len(beyond) <= math.ceil(self.outliers * len(sizes)):
            return None
        return (
            f"{len(beyond)} of {len(sizes)} {what}: the first is number {beyond[0]}, "
            f"the worst is off by {sizes.max():.3g}, and {bound:.3g} is allowed"
        )


#: By precision: two to three times what transformers itself shows on a shallow model. In float32 the tokens
#: must be equal, short of a tie in the fourth decimal. int8 stands for W8A8, which rounds the activations.
TOLERANCES = {
    "float32": Tolerance(margin=1e-4, median=1e-4, worst=1e-3),
    "float16": Tolerance(margin=0.06, median=0.008, worst=0.06),
    "bfloat16": Tolerance(margin=0.5, median=0.06, worst=0.5),
    "int8": Tolerance(margin=0.9, median=0.12, worst=0.9),
}


def tolerance_for(precision: str, has_experts: bool = False) -> Tolerance:
    reroutes = has_experts and precision != "float32"
    return replace(TOLERANCES[precision], outliers=_REROUTED_SHARE if reroutes else 0.0)


def shortfalls(scores: Array, tokens: ArrayLike) -> Array:
    """Returns how far each token's score lies below the best of its row."""
    below: Array = scores.max(axis=1) - scores[np.arange(len(scores)), np.asarray(tokens)]
    return below


@dataclass(frozen=True)
class ScaleFit:
    """The error in the attention scale that best explains an engine's errors, as a share."""

    error: float
    #: The largest error that passes. It is above `LARGEST_SCALE_ERROR` if the noise could hide that much.
    limit: float

    @property
    def is_wrong(self) -> bool:
        return abs(self.error) >= self.limit


def fit_scale(errors: ArrayLike, effects: ArrayLike, groups: ArrayLike | None = None) -> ScaleFit:
    """Fits errors to the `effects` that `WRONG_SCALE` has on the same values.

    It is Huber's regression without the largest effects, so that rerouted tokens do not steer it. Values
    with the same number in `groups` err together, and count as one towards the fit's certainty.
    """
    usual = np.isfinite(errors) & np.isfinite(effects)
    if usual.any():
        sizes = np.abs(effects)
        usual &= sizes <= np.quantile(sizes[usual], 1 - _REROUTED_SHARE)
    error, effect = np.asarray(errors)[usual], np.asarray(effects)[usual]
    if not (weight := (1 - _REROUTED_SHARE) * (effect @ effect)):
        return ScaleFit(0.0, math.inf)
    slope = 0.0
    for _ in range(_FIT_ROUNDS):
        rest = error - slope * effect
        bound = np.quantile(np.abs(rest), 1 - _REROUTED_SHARE)
        pulls = effect * rest.clip(-bound, bound)
        slope += pulls.sum() / weight
    if groups is not None:
        pulls = np.bincount(np.asarray(groups)[usual], pulls)
    step, uncertainty = WRONG_SCALE - 1, _STANDARD_ERRORS * np.linalg.norm(pulls) / weight
    return ScaleFit(float(step * slope), max(LARGEST_SCALE_ERROR, float(step * uncertainty)))
