"""Linear, norms, rotary embedding and activations. Steps without tokens never reach the library."""

from __future__ import annotations

import torch
import torch_mlu_ops as tmo
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.camb.kernels.library import ACTIVATIONS, unsupported_activation
from dlpatch.vendors.shared.cuda_like import as_rows

__all__ = ["KERNELS"]

_MAX_ROTARY_HEAD_DIM = 256


class Linear(contracts.Linear):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.numel():
            return super().__call__(x, weight, bias)
        result: Tensor = tmo.matmul(as_rows(x), weight, bias)
        return result.view(*x.shape[:-1], len(weight))


class RmsNorm(contracts.RmsNorm):
    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not x.numel():
            return x
        result: Tensor = tmo.fused_rms_norm(as_rows(x), None, weight, None, None, self.spec.eps, False)
        return result.view(x.shape)


class AddRmsNorm(contracts.AddRmsNorm):
    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if not x.numel():
            return x, residual
        rows, residuals = as_rows(x), as_rows(residual)
        result, total = tmo.fused_rms_norm(rows, residuals, weight, None, None, self.spec.eps, True)
        return result.view(x.shape), total.view(x.shape)


def _unsupported_rotary(spec: contracts.RotarySpec) -> str | None:
    too_large = spec.head_dim > _MAX_ROTARY_HEAD_DIM
    return f"apply_rotary takes head sizes up to {_MAX_ROTARY_HEAD_DIM}" if too_large else None


def _rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, spec: contracts.RotarySpec
) -> tuple[Tensor, Tensor]:
    if not len(query):
        return query, key
    # The op wants an angle for each value, not for each pair.
    axis = -1 if spec.interleaved else -2
    cos, sin = (torch.stack((x, x), axis).flatten(1).to(query.dtype) for x in (cos, sin))
    # All tokens pass as one sequence from position 0, so each finds its own row. sin comes before cos.
    query, key = (
        tmo.apply_rotary(x[None], sin, cos, None, None, spec.interleaved, False, False, len(x))[0]
        for x in (query, key)
    )
    return query, key


class Rotary(contracts.Rotary):
    @classmethod
    def unsupported(cls, spec: contracts.RotarySpec) -> str | None:
        return _unsupported_rotary(spec)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(query, key, cos, sin, self.spec)


class MultimodalRotary(contracts.MultimodalRotary):
    @classmethod
    def unsupported(cls, spec: contracts.MultimodalRotarySpec) -> str | None:
        return _unsupported_rotary(spec)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(query, key, self.merge_axes(cos), self.merge_axes(sin), self.spec)


class GatedActivation(contracts.GatedActivation):
    @classmethod
    def unsupported(cls, spec: contracts.ActivationSpec) -> str | None:
        return unsupported_activation("active", spec.activation)

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel():
            return super().__call__(x)
        mode, options = ACTIVATIONS[self.spec.activation]
        result: Tensor = tmo.active(as_rows(x), mode, True, **options)
        return result.view(*x.shape[:-1], self.spec.size)


KERNELS = (Linear, RmsNorm, AddRmsNorm, Rotary, MultimodalRotary, GatedActivation)
