"""The attention and cache ops that the kernels may call on each card, and their limits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from dlpatch.vendors.ascend.chips import Chip, Release

__all__ = ["AttentionLimits", "attention_limits"]


@dataclass(frozen=True)
class AttentionLimits:
    """What the ops take on one chip under one release of CANN."""

    ops: frozenset[str]
    #: Bounds of one attention call.
    max_sequences: int
    max_context: int


@cache
def attention_limits(chip: Chip, cann: Release) -> AttentionLimits:
    if chip.name == "310P":
        ops = {"npu_incre_flash_attention", "npu_prompt_flash_attention", "npu_scatter_nd_update_"}
        return AttentionLimits(frozenset(ops), 256, 65535)
    return AttentionLimits(
        frozenset({"npu_fused_infer_attention_score", "npu_scatter_nd_update_"}), 4096, 262144
    )
