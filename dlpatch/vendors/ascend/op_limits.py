"""The fused ops that the kernels may call on each card, but for dense attention's, and their limits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from dlpatch.vendors.ascend.chips import Chip, Release

__all__ = ["OpLimits", "op_limits"]


@dataclass(frozen=True)
class OpLimits:
    """What the ops take on one chip under one release of CANN."""

    ops: frozenset[str]
    #: The widths of a head that `npu_apply_rotary_pos_emb` takes.
    rotary_widths: tuple[int, ...]
    #: How many values of query and key it takes for one token in float16. It takes half as many in bfloat16.
    max_rotary_values: int
    #: Whether `npu_top_k_top_p` takes any k, and keeps the best token however small p is.
    filters_by_any_k: bool = False
    #: The shortest row that a norm takes, in bytes.
    min_norm_bytes: int = 1
    #: The result of `npu_swiglu` is a multiple of this wide.
    gate_alignment: int = 1
    #: The hidden and intermediate sizes of experts are multiples of this.
    expert_alignment: int = 1
    #: Sorting tokens by expert gives the end of each expert's rows, whatever it is asked for.
    counts_cumulatively: bool = False
    #: The grouped product would convert every expert's weights at each call, unless they are in NZ.
    experts_in_nz: bool = False
    #: The grouped product takes quantised weights.
    groups_quantised: bool = True
    #: `npu_quant_grouped_matmul_dequant` takes weights in NZ, and so need not rearrange them at each call.
    rounding_product_takes_nz: bool = False
    #: The int8 product reads its weights as [out, in], and not as [in, out].
    int8_weights_by_output: bool = False
    #: The softmax gating is the reduced one: float16, a multiple of 16 experts up to 256, and 1024 rows.
    small_gating: bool = False
    #: `npu_recurrent_gated_delta_rule` takes a decay for each channel of a key.
    decays_by_channel: bool = False
    #: The grouped product of 16-bit weights adds a bias.
    groups_with_bias: bool = True


_EVERYWHERE = frozenset(
    {
        "npu_add_rms_norm",
        "npu_apply_rotary_pos_emb",
        "npu_format_cast_",
        "npu_grouped_matmul",
        "npu_moe_init_routing_v2",
        "npu_moe_token_unpermute",
        "npu_quant_matmul",
        "npu_quantize",
        "npu_rms_norm",
        "npu_swiglu",
    }
)
_A2_A3 = OpLimits(
    _EVERYWHERE
    | {
        "npu_dequant_swiglu_quant",
        "npu_dynamic_quant",
        "npu_moe_distribute_combine_v2",
        "npu_moe_distribute_dispatch_v2",
        "npu_moe_gating_top_k",
        "npu_moe_gating_top_k_softmax",
        "npu_rotary_mul",
        "npu_top_k_top_p",
        "npu_weight_quant_batchmatmul",
    },
    rotary_widths=(128,),
    max_rotary_values=152 * 128,
)
_SINCE_8_5 = {
    "npu_clipped_swiglu",
    "npu_kv_quant_sparse_flash_attention",
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_recurrent_gated_delta_rule",
    "npu_sparse_flash_attention",
}
_310P = OpLimits(
    _EVERYWHERE,
    rotary_widths=(128,),
    max_rotary_values=200 * 128,
    min_norm_bytes=32,
    gate_alignment=32,
    expert_alignment=32,
    counts_cumulatively=True,
    experts_in_nz=True,
    groups_quantised=False,
    int8_weights_by_output=True,
    small_gating=True,
    groups_with_bias=False,
)


@cache
def op_limits(chip: Chip, cann: Release) -> OpLimits:
    limits = _310P if chip.name == "310P" else _A2_A3
    if cann >= (8, 5):
        limits = replace(limits, rotary_widths=(64, 128))
    if cann >= (8, 5) and chip.name == "310P":
        ops = limits.ops | {"npu_quant_grouped_matmul_dequant"}
        limits = replace(limits, ops=ops, rounding_product_takes_nz=cann >= (9, 1))
    if cann >= (8, 5) and chip.name != "310P":
        limits = replace(limits, ops=limits.ops | _SINCE_8_5)
    if cann >= (9, 1) and chip.name != "310P":
        limits = replace(limits, ops=limits.ops | {"npu_chunk_gated_delta_rule"})
    if cann >= (9, 0):
        limits = replace(limits, filters_by_any_k=True, decays_by_channel=True)
    if cann >= (9, 1):
        limits = replace(limits, ops=limits.ops | {"npu_moe_gating_top_k_softmax"})
    return limits
