"""Rotary embedding. The engine computes the angles, so every kind of scaling works unchanged."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dlpatch.kernels.op import Op, Spec


@dataclass(frozen=True, kw_only=True)
class RotarySpec(Spec):
    head_dim: int
    #: The leading part of each head that turns.
    rotary_dim: int
    #: Pairs are neighbours (GPT-J), not one from each half (NeoX).
    interleaved: bool = False


@dataclass(frozen=True, kw_only=True)
class MultimodalRotarySpec(RotarySpec):
    #: How many consecutive pairs follow each position axis (time, height, width).
    sections: tuple[int, ...]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, spec: RotarySpec) -> Tensor:
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    turning = x[..., : spec.rotary_dim].float()
    a, b = (turning[..., 0::2], turning[..., 1::2]) if spec.interleaved else turning.chunk(2, -1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    turned = (torch.stack(pair, -1).flatten(-2) if spec.interleaved else torch.cat(pair, -1)).to(x.dtype)
    return turned if spec.rotary_dim == spec.head_dim else torch.cat((turned, x[..., spec.rotary_dim :]), -1)


class Rotary(Op[RotarySpec]):
    """Turns query and key [tokens, their heads, head_dim].

    cos and sin are [tokens, rotary_dim / 2], in float32 or the spec's dtype.
    """

    name = "rotary"
    overwrites = ("query", "key")

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(query, cos, sin, self.spec), _rotate(key, cos, sin, self.spec)


class MultimodalRotary(Op[MultimodalRotarySpec]):
    """`Rotary` with several position axes: cos and sin are [axes, tokens, rotary_dim / 2]."""

    name = "multimodal_rotary"
    overwrites = ("query", "key")

    def merge_axes(self, angles: Tensor) -> Tensor:
        """Each section from its own axis: [tokens, rotary_dim / 2]."""
        sections = angles.split_with_sizes(self.spec.sections, -1)
        return torch.cat([section[axis] for axis, section in enumerate(sections)], -1)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.merge_axes(cos), self.merge_axes(sin)
        return _rotate(query, cos, sin, self.spec), _rotate(key, cos, sin, self.spec)
