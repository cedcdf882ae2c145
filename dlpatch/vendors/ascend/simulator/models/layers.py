"""Norms, rotary embedding, the gated activation and scatter."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    A2_A3,
    EVERY_CHIP,
    FLOATS,
    Results,
    model,
    require,
    require_dtype,
    require_indices,
)


def _normalised(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    axes = list(range(-gamma.dim(), 0))
    rstd = 1 / (x.float().pow(2).mean(axes, keepdim=True) + epsilon).sqrt()
    return x.float() * rstd * gamma.float(), rstd


@model(EVERY_CHIP)
def npu_rms_norm(machine: Machine, input: Tensor, gamma: Tensor, epsilon: float) -> Results:
    return _normalised(input, gamma, epsilon)


@model(EVERY_CHIP)
def npu_add_rms_norm(machine: Machine, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Results:
    total = x1.float() + x2.float()
    normalised, rstd = _normalised(total, gamma, epsilon)
    return normalised, None if machine.chip == "310P" else rstd, total


@model(EVERY_CHIP)
def npu_swiglu(machine: Machine, input: Tensor, dim: int) -> Results:
    first, second = input.float().chunk(2, dim)
    return [first * first.sigmoid() * second]


@model(A2_A3)
def npu_clipped_swiglu(
    machine: Machine,
    x: Tensor,
    *,
    group_index: Tensor | None,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> Results:
    wide = x.float()
    gates, values = (wide[..., 0::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    gates = gates.clamp_max(limit)
    result = gates / (1 + (-alpha * gates).exp()) * (values.clamp(-limit, limit) + bias)
    if group_index is not None:
        # The rows after the last group are not computed.
        result.flatten(0, -2)[int(group_index.sum()) :] = torch.nan
    return [result]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    x = x.float()
    if mode == "half":
        first, second = x.chunk(2, -1)
        partners = torch.cat((-second, first), -1)
    else:
        partners = torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
    return x * cos.float() + partners * sin.float()


@model(EVERY_CHIP)
def npu_apply_rotary_pos_emb(
    machine: Machine, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> Results:
    """torch_npu returns query and key themselves, so the results overwrite them."""
    return _rotated(query, cos, sin, rotary_mode), _rotated(key, cos, sin, rotary_mode)


@model(EVERY_CHIP)
def npu_rotary_mul(machine: Machine, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Results:
    return [_rotated(input, r1, r2, rotary_mode)]


@model(EVERY_CHIP)
def npu_scatter_nd_update_(machine: Machine, input: Tensor, indices: Tensor, updates: Tensor) -> Results:
    integers = () if machine.chip == "310P" else (torch.int64, torch.int8)
    require_dtype(machine.chip, (*FLOATS, torch.bool, *integers), input=input, updates=updates)
    require_dtype(machine.chip, (torch.int32, torch.int64), indices=indices)
    require(
        indices.dim() >= 2 and indices.shape[-1] <= input.dim(), "indices must be [..., axes of the input]"
    )
    expected = indices.shape[:-1] + input.shape[indices.shape[-1] :]
    require(updates.shape == expected, f"updates must be {tuple(expected)}, not {tuple(updates.shape)}")
    coordinates = indices.long().unbind(-1)
    for coordinate, size in zip(coordinates, input.shape, strict=False):
        require_indices(coordinate, size, "indices")
    input[coordinates] = updates
    return ()
