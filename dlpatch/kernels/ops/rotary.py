"""Rotary embedding. The engine computes the angles, so every kind of scaling works unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["MultimodalRotary", "MultimodalRotarySpec", "Rotary", "RotarySpec", "rotate_pairs"]


@dataclass(frozen=True, kw_only=True)
class RotarySpec(Spec):
    head_dim: int
    #: The leading part of each head that is rotated.
    rotary_dim: int
    #: Pairs are neighbours (GPT-J), not one from each half (NeoX).
    interleaved: bool = False
    #: The heads of the query and of the key, where the layer knows them. A kernel must take others too.
    heads: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class MultimodalRotarySpec(RotarySpec):
    #: How many consecutive pairs follow each position axis (time, height, width).
    sections: tuple[int, ...]


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, spec: RotarySpec) -> Tensor:
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    leading = x[..., : spec.rotary_dim].float()
    a, b = (leading[..., 0::2], leading[..., 1::2]) if spec.interleaved else leading.chunk(2, -1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    rotated = (torch.stack(pair, -1).flatten(-2) if spec.interleaved else torch.cat(pair, -1)).to(x.dtype)
    return (
        rotated if spec.rotary_dim == spec.head_dim else torch.cat((rotated, x[..., spec.rotary_dim :]), -1)
    )


def _arguments(make: Inputs, spec: RotarySpec, *rows: int, dtype: torch.dtype) -> dict[str, Tensor]:
    query, key, _ = make.fused(rows[-1], (*(spec.heads or (6, 2)), 2), spec.head_dim)
    angles = make.normal(*rows, spec.rotary_dim // 2, scale=3, dtype=torch.float32)
    cos, sin = torch.cat((angles.cos(), angles.sin()), -1).to(dtype).chunk(2, -1)
    return {"query": query, "key": key, "cos": cos, "sin": sin}


class Rotary(Op[RotarySpec]):
    """Rotates query and key [tokens, their heads, head_dim].

    cos and sin are [tokens, rotary_dim / 2], in float32 or the spec's dtype. A kernel that gets the same two
    objects again may reuse what it derived from them, so callers never change them in place.
    """

    name = "rotary"
    overwrites = ("query", "key")

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate_pairs(query, cos, sin, self.spec), rotate_pairs(key, cos, sin, self.spec)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        shapes = [(16, 128, 128), (1, 64, 64), (7, 128, 64), (5, 80, 20), (33, 6, 6), (0, 128, 128)]
        for interleaved, (tokens, dim, rotary_dim) in product((False, True), shapes):
            spec = RotarySpec(dtype=make.dtype, head_dim=dim, rotary_dim=rotary_dim, interleaved=interleaved)
            for dtype in dict.fromkeys((make.dtype, torch.float32)):
                yield spec, _arguments(make, spec, tokens, dtype=dtype), f"{tokens} tokens, {dtype} angles"

    @classmethod
    def trial(cls, make: Inputs, spec: RotarySpec) -> Cases:
        yield spec, _arguments(make, spec, TRIAL_TOKENS, dtype=make.dtype), f"{TRIAL_TOKENS} tokens"


class MultimodalRotary(Op[MultimodalRotarySpec]):
    """Rotates like `Rotary`, with several position axes: cos and sin are [axes, tokens, rotary_dim / 2]."""

    name = "multimodal_rotary"
    overwrites = ("query", "key")

    def merge_axes(self, angles: Tensor) -> Tensor:
        """Takes each section from its own axis, which gives [tokens, rotary_dim / 2]."""
        sections = angles.split_with_sizes(self.spec.sections, -1)
        return torch.cat([section[axis] for axis, section in enumerate(sections)], -1)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.merge_axes(cos), self.merge_axes(sin)
        return rotate_pairs(query, cos, sin, self.spec), rotate_pairs(key, cos, sin, self.spec)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for tokens, dim, sections in [(16, 128, (16, 24, 24)), (1, 64, (8, 12, 12)), (9, 32, (2, 3, 3))]:
            rotary_dim = 2 * sum(sections)
            spec = MultimodalRotarySpec(
                dtype=make.dtype, head_dim=dim, rotary_dim=rotary_dim, sections=sections
            )
            yield spec, _arguments(make, spec, 3, tokens, dtype=make.dtype), f"{tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: MultimodalRotarySpec) -> Cases:
        arguments = _arguments(make, spec, len(spec.sections), TRIAL_TOKENS, dtype=make.dtype)
        yield spec, arguments, f"{TRIAL_TOKENS} tokens"
