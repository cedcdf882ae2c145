"""Hyper-connections: several residual streams, which each block reads and writes by learned shares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["HyperMix", "HyperMixSpec"]


@dataclass(frozen=True, kw_only=True)
class HyperMixSpec(Spec):
    streams: int
    size: int
    norm_eps: float
    #: Added to the shares for reading, to the mixing matrix, and to each sum that divides it.
    eps: float
    #: The rounds that make the mixing matrix's rows and columns sum to one. 0: the streams are only read.
    rounds: int

    @property
    def outputs(self) -> int:
        return self.streams * (2 + self.streams if self.rounds else 1)


class HyperMix(Op[HyperMixSpec]):
    """Returns a block's input [tokens, size], read from the streams x [tokens, streams, size].

    With rounds, it also returns the float32 shares of the block's output, [tokens, streams], and the float32
    matrix [tokens, from, to] that mixes the streams. All three come from the normalised streams, by weight
    [outputs, streams * size], a scale for each of the three, and base [outputs]. Those are float32.
    """

    name = "hyper_mix"

    def __call__(self, x: Tensor, weight: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, ...]:
        spec, count, wide = self.spec, self.spec.streams, x.float()
        flat = wide.flatten(1)
        logits = functional.linear(flat, weight) * torch.rsqrt(
            flat.square().mean(-1, keepdim=True) + spec.norm_eps
        )
        reads = (logits[:, :count] * scale[:1] + base[:count]).sigmoid() + spec.eps
        block_input = (reads[..., None] * wide).sum(1).to(x.dtype)
        if not spec.rounds:
            return (block_input,)
        writes = 2 * (logits[:, count : 2 * count] * scale[1:2] + base[count : 2 * count]).sigmoid()
        mix = (logits[:, 2 * count :] * scale[2:] + base[2 * count :]).unflatten(1, (count, count))
        mix = mix.softmax(-1) + spec.eps
        for axis in [1, *[2, 1] * (spec.rounds - 1)]:
            mix = mix / (mix.sum(axis, keepdim=True) + spec.eps)
        return block_input, writes, mix

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = HyperMixSpec(dtype=make.dtype, streams=4, size=256, norm_eps=1e-6, eps=1e-3, rounds=20)
        specs = [plain, replace(plain, streams=3, size=37, rounds=1), replace(plain, rounds=0)]
        for spec, tokens in product(specs, (16, 1, 0)):
            yield spec, cls._arguments(make, spec, tokens), f"{tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: HyperMixSpec) -> Cases:
        yield spec, cls._arguments(make, spec, TRIAL_TOKENS), f"{TRIAL_TOKENS} tokens"

    @staticmethod
    def _arguments(make: Inputs, spec: HyperMixSpec, tokens: int) -> dict[str, Any]:
        return {
            "x": make.normal(tokens, spec.streams, spec.size, scale=3),
            "weight": make.weights(spec.outputs, spec.streams * spec.size).float(),
            "scale": make.normal(3 if spec.rounds else 1, dtype=torch.float32),
            "base": make.normal(spec.outputs, dtype=torch.float32),
        }
