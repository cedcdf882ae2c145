"""Linear, norms, rotary embedding and activations. An empty launch is an error, so none is made."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.ops.activation import Activation
from dlpatch.vendors.maca.kernels.library import ops
from dlpatch.vendors.shared.cuda_like import as_rows

__all__ = ["KERNELS", "gate"]


class Linear(contracts.Linear):
    """In MetaX's torch, `linear` is the vendor's GEMM already."""


class RmsNorm(contracts.RmsNorm):
    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        rows = as_rows(x)
        result = torch.empty_like(rows)
        if len(rows):
            ops.rms_norm(result, rows, weight, self.spec.eps)
        return result.view(x.shape)


class AddRmsNorm(contracts.AddRmsNorm):
    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows, total = as_rows(x), as_rows(residual)
        if len(rows):
            ops.fused_add_rms_norm(rows, total, weight, self.spec.eps)
        return rows.view(x.shape), total.view(x.shape)


def _rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, spec: contracts.RotarySpec
) -> tuple[Tensor, Tensor]:
    # The op steps through the heads of both by one stride; flattening copies only heads that lie apart.
    queries, keys = query.flatten(1), key.flatten(1)
    if len(query):
        # It looks angles up by position, so each token is given a position of its own.
        positions = torch.arange(len(query), device=query.device)
        angles = torch.cat((cos, sin), -1).to(query.dtype)
        ops.rotary_embedding(positions, queries, keys, spec.head_dim, angles, not spec.interleaved)
    return queries.view(query.shape), keys.view(key.shape)


class Rotary(contracts.Rotary):
    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(query, key, cos, sin, self.spec)


class MultimodalRotary(contracts.MultimodalRotary):
    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(query, key, self.merge_axes(cos), self.merge_axes(sin), self.spec)


def gate(rows: Tensor, activation: Activation) -> Tensor:
    result = rows.new_empty(len(rows), rows.shape[1] // 2)
    if len(rows):
        getattr(ops, f"{activation}_and_mul")(result, rows)
    return result


class GatedActivation(contracts.GatedActivation):
    def __call__(self, x: Tensor) -> Tensor:
        return gate(as_rows(x), self.spec.activation).view(*x.shape[:-1], self.spec.size)


KERNELS = (Linear, RmsNorm, AddRmsNorm, Rotary, MultimodalRotary, GatedActivation)
