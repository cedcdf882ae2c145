"""Finds the rows of a step from which no token can be drawn, so that only their requests fail.

Nothing here waits for the device: a failure travels to the host in place of the row's token. The module
does not import torch, because the engines' front ends read the messages.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["MESSAGES", "MISCOUNTED", "NOT_FINITE", "NO_TOKEN_LEFT", "mark", "set_aside"]

#: These stand in place of a token. Engines pad with -1.
NOT_FINITE, NO_TOKEN_LEFT, MISCOUNTED = -2, -3, -4

MESSAGES = {
    NOT_FINITE: "The model's logits for this request are not finite. If the model runs in float16, its "
    "activations have probably overflowed: start the engine with the dtype bfloat16, or with float32.",
    NO_TOKEN_LEFT: "The sampling options of this request leave no token to choose. Together they rule out "
    "every token, or a penalty or bias drives a score beyond the range of float32. Relax one of them.",
    MISCOUNTED: "dlpatch has counted this request's tokens otherwise than the engine, so attention would be "
    "wrong. Please report this with the output of `dlpatch status`.",
}


def set_aside(logits: Tensor, temperatures: Tensor | None = None) -> Tensor:
    """Returns which rows have a NaN, positive infinity or no finite value, and fills those with zeros.

    A sampler can then draw from every row. Call it on the model's logits for `NOT_FINITE`, and again after
    the request's options have changed them for `NO_TOKEN_LEFT`. Give the `temperatures` that the rows are yet
    to be divided by.
    """
    best = logits.amax(-1)
    unusable = ~(best if temperatures is None else best / temperatures.view(-1)).isfinite()
    # Only the host can look at the result for free.
    if not logits.is_cpu or unusable.any():
        logits.masked_fill_(unusable[:, None], 0)
    return unusable


def mark(tokens: Tensor, not_finite: Tensor, no_token_left: Tensor | None = None) -> Tensor:
    """Returns `tokens` with a key of `MESSAGES` in each row that was set aside."""
    if no_token_left is not None:
        tokens = tokens.where(~no_token_left, NO_TOKEN_LEFT)
    # Some devices have no fast masked fill for int64.
    return tokens.where(~not_finite, NOT_FINITE)
