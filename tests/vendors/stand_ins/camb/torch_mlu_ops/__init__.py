"""Stands in for torch_mlu_ops, after its docstrings and the calls in Cambricon's own vLLM plugin."""
# ruff: noqa: F401

from tests.vendors.stand_ins.releases import is_before

from .attention import flash_attention, reshape_paged_cache, single_query_cached_kv_attn
from .dense import active, apply_rotary, fused_rms_norm, matmul
from .moe import (
    group_gemm,
    moe_active,
    moe_combine_result,
    moe_expand_input,
    moe_gen_idx,
    moe_sigmoid_topk,
    moe_softmax_topk,
)
from .quantised import scaled_matmul, scaled_quantize, smooth_quant_group_gemm

if is_before("torch_mlu_ops", "1.12.1"):
    from .quantised import per_token_smooth_quantize, smooth_quant_matmul
