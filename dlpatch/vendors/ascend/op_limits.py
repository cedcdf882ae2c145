"""The fused ops that the kernels may call on each card, but for attention's, and their limits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from dlpatch.vendors.ascend.chips import Chip, Release

__all__ = ["OpLimits", "op_limits"]


@dataclass(frozen=True)
class OpLimits:
    """What the ops take on one chip under one release of CANN."""

    ops: frozenset[str]
    #: The shortest row that a norm takes, in bytes.
    min_norm_bytes: int = 1
    #: Widths of an expert's matrices are multiples of this.
    expert_alignment: int = 1


_EVERYWHERE = frozenset(
    {
        "npu_add_rms_norm",
        "npu_apply_rotary_pos_emb",
        "npu_grouped_matmul",
        "npu_moe_init_routing_v2",
        "npu_rms_norm",
    }
)
_A3 = _EVERYWHERE | {
    "npu_convert_weight_to_int4pack",
    "npu_dynamic_quant",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_quant_matmul",
    "npu_weight_quant_batchmatmul",
}


@cache
def op_limits(chip: Chip, cann: Release) -> OpLimits:
    if chip.name == "310P":
        return OpLimits(_EVERYWHERE, min_norm_bytes=32, expert_alignment=16)
    return OpLimits(_A3 if chip.name == "A3" else _A3 | {"npu_moe_finalize_routing", "npu_swiglu"})
