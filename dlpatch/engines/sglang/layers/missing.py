"""The small layers that some of SGLang's models lack. `fixes/models.py` adds them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from sglang.srt.layers.layernorm import RMSNorm
    from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

__all__ = ["LayerNormByHead", "RotaryInPlace"]


class LayerNormByHead(nn.Module):
    """A layer norm with its own weight for each head. It loads all of them, and uses those of its rank."""

    def __init__(self, size: int, eps: float, heads: int, own_heads: range) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(size, eps, bias=False) for _ in range(heads))
        self._size, self._eps, self._own_heads = size, eps, own_heads

    def forward(self, x: Tensor) -> Tensor:
        norms: Any = self.norms
        weights = torch.stack([norms[head].weight for head in self._own_heads])
        normed = functional.layer_norm(x.reshape(len(x), -1, self._size), [self._size], eps=self._eps)
        return (normed * weights).flatten(1)


class RotaryInPlace(nn.Module):
    """Rotates a query and a key, normalises their heads if it has a norm, and writes both back."""

    def __init__(self, rotary: RotaryEmbedding, norm: RMSNorm) -> None:
        super().__init__()
        self.rotary, self.norm = rotary, norm

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        for target, result in zip((query, key), self.rotary(positions, query, key), strict=True):
            heads = result.reshape(-1, self.rotary.head_size)
            target.copy_((heads if self.norm is None else self.norm(heads)).reshape(target.shape))
        return query, key
