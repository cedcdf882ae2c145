"""Drawing a token."""

from __future__ import annotations

from lmdeploy.pytorch.backends.multinomial_sampling import MultinomialSamplingImpl
from torch import Tensor

from dlpatch.engines.shared.sampling import draw, uniform

__all__ = ["SeededSampling"]


class SeededSampling(MultinomialSamplingImpl):
    """lmdeploy's portable sampler ignores the seeds. Here a draw depends on the seed and position alone."""

    def forward(
        self, scores: Tensor, seeds: Tensor, offsets: Tensor, indices: Tensor | None = None
    ) -> Tensor:
        numbers = [uniform(*pair) for pair in zip(seeds.tolist(), offsets.tolist(), strict=True)]
        chosen = draw(scores.float().log(), numbers)
        return chosen if indices is None else indices.gather(1, chosen[:, None])[:, 0]
