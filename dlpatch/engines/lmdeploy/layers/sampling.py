"""Draws a token from the probabilities."""

from __future__ import annotations

import torch
from lmdeploy.pytorch.backends.multinomial_sampling import MultinomialSamplingImpl
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.noise import exponentials

__all__ = ["SeededSampling"]


class SeededSampling(MultinomialSamplingImpl):
    """Draws by the seed and the position alone. lmdeploy's portable sampler ignores the seeds."""

    def __init__(self, context: Context) -> None:
        """Takes a context like every implementation. It needs no kernel."""

    def forward(
        self, scores: Tensor, seeds: Tensor, offsets: Tensor, indices: Tensor | None = None
    ) -> Tensor:
        if indices is None:
            indices = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
        # A token's number goes by its id, because rounding and the batch change its place among the scores.
        winners = (scores.float() / exponentials(seeds, offsets, indices)).argmax(-1, keepdim=True)
        return indices.gather(1, winners)[:, 0]
