"""What each chip can do, from the pages of torch_npu's ops in Ascend/op-plugin."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from dlpatch.errors import VendorError
from dlpatch.kernels.limits import Limits

__all__ = ["CHIPS", "Chip", "chip_of"]


@dataclass(frozen=True)
class Chip:
    """One family of Ascend chips, with its limits and fused ops."""

    name: str
    #: Matches the name that CANN gives the SoC.
    soc_pattern: str
    limits: Limits
    #: The fused ops that the kernels may call on it.
    ops: frozenset[str]
    #: Bounds of one attention call.
    max_sequences: int
    max_context: int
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
        "npu_scatter_nd_update_",
    }
)

_A2_CONTEXT = 262144
A2 = Chip(
    name="A2",
    soc_pattern=r"Ascend910B\d.*",
    limits=Limits(
        dtypes=("bfloat16", "float16"),
        # Prefill takes multiples of 128 up to 512; decode takes those too.
        block_sizes=(128, 256, 384, 512),
        vision_head_size=128,
        captures_graphs=True,
        max_graph_context=_A2_CONTEXT,
    ),
    ops=_EVERYWHERE
    | {
        "npu_convert_weight_to_int4pack",
        "npu_dynamic_quant",
        "npu_fused_infer_attention_score",
        "npu_moe_finalize_routing",
        "npu_moe_gating_top_k",
        "npu_moe_gating_top_k_softmax",
        "npu_quant_matmul",
        "npu_swiglu",
        "npu_weight_quant_batchmatmul",
    },
    max_sequences=4096,
    max_context=_A2_CONTEXT,
)
# The pages of two ops list A2 alone.
A3 = replace(
    A2, name="A3", soc_pattern=r"Ascend910_93\d+.*", ops=A2.ops - {"npu_moe_finalize_routing", "npu_swiglu"}
)
ATLAS_310P = Chip(
    name="310P",
    soc_pattern=r"Ascend310P\d.*",
    limits=Limits(dtypes=("float16",), block_sizes=(128, 16, 32, 64, 256), cached_prefill_runs_alone=True),
    ops=_EVERYWHERE | {"npu_incre_flash_attention", "npu_prompt_flash_attention"},
    max_sequences=256,
    max_context=65535,
    min_norm_bytes=32,
    expert_alignment=16,
)
CHIPS = (A2, A3, ATLAS_310P)


def chip_of(soc_name: str) -> Chip:
    """Returns the chip that CANN names so. Raises `VendorError` for an unknown one."""
    for chip in CHIPS:
        if re.fullmatch(chip.soc_pattern, soc_name):
            return chip
    known = ", ".join(chip.name for chip in CHIPS)
    raise VendorError(
        f"This Ascend chip is {soc_name}, and dlpatch knows the limits of {known} only. "
        "Use DLPATCH_VENDOR=cpu, or add the chip to dlpatch/vendors/ascend/chips.py."
    )
