"""Norms, rotary embedding, the gated activation and scatter."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import (
    EVERY_CHIP,
    FLOATS,
    Results,
    model,
    require,
    require_contiguous,
    require_dtype,
    require_indices,
)


def _normalised(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require(x.shape[x.dim() - gamma.dim() :] == gamma.shape, "gamma must have the input's last axes")
    axes = list(range(-gamma.dim(), 0))
    rstd = 1 / (x.float().pow(2).mean(axes, keepdim=True) + epsilon).sqrt()
    return x.float() * rstd * gamma.float(), rstd


@model(EVERY_CHIP)
def npu_rms_norm(machine: Machine, input: Tensor, gamma: Tensor, epsilon: float) -> Results:
    require(2 <= input.dim() <= 8, "the input must have 2 to 8 axes")
    wider_gamma = machine.chip != "310P" and gamma.dtype is torch.float32
    require_dtype(machine.chip, FLOATS, input=input, gamma=None if wider_gamma else gamma)
    if machine.chip == "310P":
        require(input.shape[-1] * input.itemsize >= 32, "the last axis must hold at least 32 bytes")
    return _normalised(input, gamma, epsilon)


@model(EVERY_CHIP)
def npu_add_rms_norm(machine: Machine, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Results:
    require_dtype(machine.chip, FLOATS, x1=x1, x2=x2, gamma=gamma)
    require(x1.numel() and x1.shape == x2.shape, "x1 and x2 must have one shape, and not be empty")
    total = x1.float() + x2.float()
    normalised, rstd = _normalised(total, gamma, epsilon)
    return normalised, None if machine.chip == "310P" else rstd, total


@model(("A2",))
def npu_swiglu(machine: Machine, input: Tensor, dim: int) -> Results:
    require_dtype(machine.chip, FLOATS, input=input)
    require_contiguous(input=input)
    require(input.numel() and input.shape[dim] % 2 == 0, "the input must not be empty, and dim must be even")
    first, second = input.float().chunk(2, dim)
    return [first * first.sigmoid() * second]


@model(EVERY_CHIP)
def npu_apply_rotary_pos_emb(
    machine: Machine, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> Results:
    """torch_npu returns query and key themselves, so the results overwrite them."""
    require(layout in ("BSND", "TND"), f"layout must be BSND or TND, not {layout}")
    require(rotary_mode == "half", f"rotary_mode must be half, not {rotary_mode}")
    require_dtype(machine.chip, FLOATS, query=query, key=key, cos=cos, sin=sin)
    require_contiguous(query=query, key=key)
    require(query.dim() == key.dim() == len(layout), f"query and key must be {layout}")
    require(query.numel() and key.numel(), "query and key must not be empty")
    size = query.shape[-1]
    require(size in (64, 128) and key.shape[-1] == size, f"the head size must be 64 or 128, not {size}")
    expected = (*query.shape[:-2], 1, size)
    require(cos.shape == sin.shape == expected, f"cos and sin must be {expected}")
    require(key.shape[:-2] == query.shape[:-2], "query and key must have the same tokens")

    def rotated(x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, -1)
        return x.float() * cos.float() + torch.cat((-second, first), -1) * sin.float()

    return rotated(query), rotated(key)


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
