"""The attention and cache ops that the kernels may call on each card, and their limits."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
    block_sizes: tuple[int, ...]
    #: Packed sequences may be float16, and may name more blocks than the cache has, as shared ones do.
    packs_freely: bool = False
    #: Packed sequences with grouped heads may have any head size, in blocks of 128.
    packs_any_size: bool = False
    #: That also holds with a sliding window.
    packs_any_size_in_window: bool = False
    #: A packed call with sinks can be captured.
    packs_sinks: bool = False


_FUSED = "npu_fused_infer_attention_score"
_SCATTER = "npu_scatter_nd_update_"


@cache
def attention_limits(chip: Chip, cann: Release) -> AttentionLimits:
    if chip.name == "310P":
        ops = frozenset({"npu_incre_flash_attention", "npu_prompt_flash_attention", _SCATTER})
        return AttentionLimits(ops, 256, 65536, chip.limits.block_sizes)
    # Latent attention and prompts have only one block size in common.
    first = AttentionLimits(frozenset({_FUSED, f"{_FUSED}_v2", _SCATTER}), 4096, 262144, (128,))
    if cann < (8, 5):
        return first
    return replace(
        first,
        block_sizes=chip.limits.block_sizes,
        packs_freely=True,
        packs_any_size=True,
        packs_sinks=True,
        packs_any_size_in_window=cann >= (9, 0),
    )
