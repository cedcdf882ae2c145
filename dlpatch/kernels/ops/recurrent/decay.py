"""The arithmetic of a decaying state over a chunk of tokens, so that prefill is products of matrices."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["Decay", "chunk_size"]


def chunk_size(by_channel: bool) -> int:
    """Returns the tokens of a chunk. A decay by channel needs a value for each pair of tokens and channel."""
    return 16 if by_channel else 64


class Decay:
    """How much of the state, and of each token, is left at each later token of a chunk.

    `log_decay` is [..., tokens, 1] or [..., tokens, key_dim], and not above zero. Nothing divides by a decay,
    so the strongest one is as exact as the weakest.
    """

    def __init__(self, log_decay: Tensor) -> None:
        order = torch.arange(log_decay.shape[-2], device=log_decay.device)
        is_later = (order[:, None] > order)[..., None]
        sums = (log_decay[..., :, None, :] * is_later).cumsum(-3)
        self._between = sums.exp() * (order[:, None] >= order)[..., None]
        self._since_start = log_decay.cumsum(-2).exp()

    def pairs(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns each query's decayed product with its own key and the earlier ones, and else zero."""
        if self._between.shape[-1] == 1:
            return query @ key.mT * self._between[..., 0]
        return ((self._between * key[..., None, :, :]) @ query[..., None])[..., 0]

    def read(self, state: Tensor, query: Tensor) -> Tensor:
        """Returns what each query finds in the state [..., value_dim, key_dim] from before the chunk."""
        return (query * self._since_start) @ state.mT

    def update(self, state: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns the state after the chunk, in which each token has stored its value under its key."""
        return state * self._since_start[..., -1:, :] + value.mT @ (key * self._between[..., -1, :, :])
