"""Norms, gated activations and rotary embeddings."""

from __future__ import annotations

from functools import cache

import torch
from lmdeploy.pytorch.backends.activation import GeluAndMulImpl, SiluAndMulImpl
from lmdeploy.pytorch.backends.apply_rotary_emb import ApplyRotaryEmbImpl
from lmdeploy.pytorch.backends.norm import RMSNormImpl
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.elementwise import GatedActivation, Norm, Rotation, first_halves
from dlpatch.kernels import contracts

__all__ = ["GeluAndMul", "RmsNorm", "Rotary", "SiluAndMul"]


class RmsNorm(RMSNormImpl):
    def __init__(
        self, context: Context, hidden_size: int, eps: float = 1e-6, quant_dtype: torch.dtype | None = None
    ) -> None:
        self._norm = cache(
            lambda dtype: Norm(context, contracts.NormSpec(dtype=dtype, size=hidden_size, eps=eps))
        )

    def forward(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> object:
        return self._norm(x.dtype)(x, weight, residual)


class SiluAndMul(SiluAndMulImpl):
    def __init__(self, context: Context, inplace: bool = False) -> None:
        self._activation = GatedActivation(context, "silu")

    def forward(self, x: Tensor) -> Tensor:
        return self._activation(x)


class GeluAndMul(GeluAndMulImpl):
    def __init__(self, context: Context, approximate: str = "none") -> None:
        self._activation = GatedActivation(context, "gelu_tanh" if approximate == "tanh" else "gelu")

    def forward(self, x: Tensor) -> Tensor:
        return self._activation(x)


class Rotary(ApplyRotaryEmbImpl):
    def __init__(self, context: Context) -> None:
        self._kernel = cache(
            lambda dtype, head_dim, rotary_dim, interleaved: Rotation(
                context,
                contracts.Rotary,
                contracts.RotarySpec(
                    dtype=dtype, head_dim=head_dim, rotary_dim=rotary_dim, interleaved=interleaved
                ),
            )
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        cos: Tensor,
        sin: Tensor,
        inplace: bool = True,
        complex_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        head_dim, width = query.shape[-1], cos.shape[-1]
        # lmdeploy gives each angle twice, once for each member of a pair, except in one complex form.
        if not complex_mode:
            cos, sin = first_halves(cos, sin)
        elif width == head_dim:
            cos, sin = cos[:, ::2].contiguous(), sin[:, ::2].contiguous()
        if not inplace:
            query, key = query.clone(), key.clone()
        queries, keys = (x if x.dim() == 3 else x.flatten(0, -3) for x in (query, key))
        rotated = self._kernel(query.dtype, head_dim, 2 * cos.shape[-1], complex_mode)(
            queries, keys, cos, sin
        )
        # Some models pass a slice of their heads and ignore the result, so it must be written in place.
        for target, result in zip((query, key), rotated, strict=True):
            if inplace and result is not target:
                target.copy_(result.view(target.shape))
        # Unlike slices of one projection, the results need no further copy for attention.
        return rotated[0].view(query.shape), rotated[1].view(key.shape)
