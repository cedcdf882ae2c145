"""Norm, activation and rotary embedding. Layers do not say their dtype, so the warm-up chooses kernels."""

from __future__ import annotations

from functools import cache

import torch
from lmdeploy.pytorch.backends.activation import GeluAndMulImpl, SiluAndMulImpl
from lmdeploy.pytorch.backends.apply_rotary_emb import ApplyRotaryEmbImpl
from lmdeploy.pytorch.backends.norm import RMSNormImpl
from torch import Tensor

from dlpatch.engines.shared import active
from dlpatch.kernels.ops import activation, norm, rotary

__all__ = ["GeluAndMul", "RmsNorm", "Rotary", "SiluAndMul"]


class RmsNorm(RMSNormImpl):
    def __init__(self, hidden_size: int, eps: float = 1e-6, quant_dtype: torch.dtype | None = None) -> None:
        self._kernel = cache(
            lambda op, dtype: active.context().build(
                op, norm.NormSpec(dtype=dtype, size=hidden_size, eps=eps)
            )
        )

    def forward(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> object:
        if residual is None:
            return self._kernel(norm.RmsNorm, x.dtype)(x, weight)
        return self._kernel(norm.AddRmsNorm, x.dtype)(x, residual, weight)


class _Gated:
    def __init__(self, name: activation.Activation) -> None:
        self._kernel = cache(
            lambda dtype, size: active.context().build(
                activation.GatedActivation, activation.ActivationSpec(dtype=dtype, size=size, activation=name)
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._kernel(x.dtype, x.shape[-1] // 2)(x)


class SiluAndMul(_Gated, SiluAndMulImpl):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__("silu")


class GeluAndMul(_Gated, GeluAndMulImpl):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__("gelu_tanh" if approximate == "tanh" else "gelu")


class Rotary(ApplyRotaryEmbImpl):
    def __init__(self) -> None:
        self._kernel = cache(
            lambda dtype, head_dim, rotary_dim, interleaved: active.context().build(
                rotary.Rotary,
                rotary.RotarySpec(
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
            cos, sin = cos[:, : width // 2], sin[:, : width // 2]
        elif width == head_dim:
            cos, sin = cos[:, ::2].contiguous(), sin[:, ::2].contiguous()
        if not inplace:
            query, key = query.clone(), key.clone()
        queries, keys = (x if x.dim() == 3 else x.flatten(0, -3) for x in (query, key))
        turned = self._kernel(query.dtype, head_dim, 2 * cos.shape[-1], complex_mode)(queries, keys, cos, sin)
        # Some models turn a slice of their heads and never look at the result.
        for target, result in zip((query, key), turned, strict=True):
            if result is not target:
                target.copy_(result.view(target.shape))
        return query, key
