"""Draws a token from the probabilities."""

from __future__ import annotations

from lmdeploy.pytorch.backends.multinomial_sampling import MultinomialSamplingImpl
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.sampling import draw

__all__ = ["SeededSampling"]


class SeededSampling(MultinomialSamplingImpl):
    """Draws by the seed and the position alone. lmdeploy's portable sampler ignores the seeds."""

    def __init__(self, context: Context) -> None:
        """Takes a context like every implementation. It needs no kernel."""

    def forward(
        self, scores: Tensor, seeds: Tensor, offsets: Tensor, indices: Tensor | None = None
    ) -> Tensor:
        if indices is not None:
            # Rounding may change the order of the sorted scores, but not that of the vocabulary.
            scores = scores.new_zeros(len(scores), int(indices.max()) + 1).scatter_(1, indices, scores)
        return draw(scores.float().log(), seeds.tolist(), offsets.tolist())
