"""Draws a token. It depends on the seed and the position alone, whichever of the two ways it is drawn in."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from lmdeploy.pytorch.backends.multinomial_sampling import MultinomialSamplingImpl
from torch import Tensor

from dlpatch.engines.shared import sampling
from dlpatch.engines.shared.context import Context
from dlpatch.kernels.ops.sampling import draw_among

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import SamplingInputs

__all__ = ["SeededSampling", "sample_by_the_ops"]


class SeededSampling(MultinomialSamplingImpl):
    """Draws from the tokens that lmdeploy has sorted and cut off. Its portable sampler ignores the seeds."""

    def __init__(self, context: Context) -> None:
        """Takes a context like every implementation. It needs no kernel."""

    def forward(
        self, scores: Tensor, seeds: Tensor, offsets: Tensor, indices: Tensor | None = None
    ) -> Tensor:
        if indices is None:
            indices = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
        return draw_among(scores.float(), indices.long(), seeds, offsets)


def sample_by_the_ops(context: Context, logits: Tensor, inputs: SamplingInputs) -> Tensor:
    """Applies top-k, top-p and min-p in lmdeploy's order, and draws."""
    (rows, width), top_k = logits.shape, inputs.top_k
    max_k = inputs.max_top_k if inputs.max_top_k > 0 else None
    if top_k is not None:
        top_k = torch.where(top_k > 0, top_k.clamp(max=width), width)
    elif max_k:
        top_k = torch.full((rows,), min(max_k, width), dtype=torch.int32, device=logits.device)
    # lmdeploy reads the logits again.
    kept = sampling.truncate(context, logits.to(torch.float32, copy=True), top_k, inputs.top_p, max_k)
    if inputs.min_p is not None:
        sampling.keep_min_p(kept, inputs.min_p)
    tokens = sampling.draw(context, kept, inputs.random_seeds, inputs.random_offsets)
    # A greedy request must not draw between two tied tokens.
    return tokens if top_k is None else torch.where(top_k == 1, logits.argmax(-1), tokens)
