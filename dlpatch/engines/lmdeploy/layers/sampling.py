"""Draws a token from the probabilities."""

from __future__ import annotations

from lmdeploy.pytorch.backends.multinomial_sampling import MultinomialSamplingImpl
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.sampling import draw, uniform

__all__ = ["SeededSampling"]


class SeededSampling(MultinomialSamplingImpl):
    """Draws by the seed and the position alone. lmdeploy's portable sampler ignores the seeds."""

    def __init__(self, context: Context) -> None:
        """Takes a context like every implementation. It needs no kernel."""

    def forward(
        self, scores: Tensor, seeds: Tensor, offsets: Tensor, indices: Tensor | None = None
    ) -> Tensor:
        numbers = [uniform(*pair) for pair in zip(seeds.tolist(), offsets.tolist(), strict=True)]
        chosen = draw(scores.float().log(), numbers)
        return chosen if indices is None else indices.gather(1, chosen[:, None])[:, 0]
