"""Every op contract and its spec, for adapters and vendors to import from one place."""

from __future__ import annotations

from typing import Any

from dlpatch.kernels.batch import Batch, Spare
from dlpatch.kernels.op import Op
from dlpatch.kernels.ops.activation import ActivationSpec, GatedActivation
from dlpatch.kernels.ops.attention import (
    AttentionSpec,
    LatentAttention,
    LatentAttentionSpec,
    PagedAttention,
    VisionAttention,
    VisionAttentionSpec,
)
from dlpatch.kernels.ops.cache import CacheSpec, CacheWrite, LatentCacheSpec, LatentCacheWrite
from dlpatch.kernels.ops.linear import Linear, LinearSpec, Packed, W4A16Linear, W4A16Spec, W8A8Linear
from dlpatch.kernels.ops.moe import Experts, ExpertsSpec, MoeRouting, RoutingSpec
from dlpatch.kernels.ops.norm import AddRmsNorm, NormSpec, RmsNorm
from dlpatch.kernels.ops.rotary import MultimodalRotary, MultimodalRotarySpec, Rotary, RotarySpec

__all__ = [
    "CONTRACTS",
    "ActivationSpec",
    "AddRmsNorm",
    "AttentionSpec",
    "Batch",
    "CacheSpec",
    "CacheWrite",
    "Experts",
    "ExpertsSpec",
    "GatedActivation",
    "LatentAttention",
    "LatentAttentionSpec",
    "LatentCacheSpec",
    "LatentCacheWrite",
    "Linear",
    "LinearSpec",
    "MoeRouting",
    "MultimodalRotary",
    "MultimodalRotarySpec",
    "NormSpec",
    "Op",
    "Packed",
    "PagedAttention",
    "RmsNorm",
    "Rotary",
    "RotarySpec",
    "RoutingSpec",
    "Spare",
    "VisionAttention",
    "VisionAttentionSpec",
    "W4A16Linear",
    "W4A16Spec",
    "W8A8Linear",
]

_ALL: tuple[type[Op[Any]], ...] = (
    Linear,
    RmsNorm,
    AddRmsNorm,
    Rotary,
    GatedActivation,
    CacheWrite,
    PagedAttention,
    MoeRouting,
    Experts,
    LatentCacheWrite,
    LatentAttention,
    VisionAttention,
    MultimodalRotary,
    W8A8Linear,
    W4A16Linear,
)
CONTRACTS = {contract.name: contract for contract in _ALL}
