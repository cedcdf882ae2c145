"""The arguments and attributes that the adapter knows, for each layer whose code it replaces.

The lists cover all supported releases. A name is listed if the adapter honours or refuses it, or if it only
tunes one of SGLang's own kernels. A model that sets any other is refused.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import Gemma3RMSNorm, Gemma4RMSNorm, GemmaRMSNorm, RMSNorm
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import (
    DynamicNTKScalingRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
)

from dlpatch.engines.shared.layers.arguments import Constructor, given_arguments, refuse_unknown

if TYPE_CHECKING:
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.topk import TopKConfig

__all__ = [
    "ACTIVATIONS",
    "ATTENTION",
    "EXPERTS",
    "NORMS",
    "ROTARY",
    "ROUTER",
    "check_attention",
    "check_experts",
    "check_router",
]

NORMS = (
    Constructor(
        RMSNorm,
        "hidden_size eps var_hidden_size fp32_residual has_weight weight_dtype override_orig_dtype "
        # They move a rounding, and choose among SGLang's kernels.
        "cast_x_before_out_mul x_pad_to_multiple force_native",
    ),
    Constructor(GemmaRMSNorm, "hidden_size eps"),
    Constructor(Gemma3RMSNorm, "dim eps"),
    Constructor(Gemma4RMSNorm, "dim eps scale_shift with_scale"),
)
ACTIVATIONS = (Constructor(SiluAndMul, ""), Constructor(GeluAndMul, "approximate"))

_ROTATION = "head_size rotary_dim max_position_embeddings base is_neox_style dtype"
# The other subclasses put all that their arguments say into the table of angles.
ROTARY = (
    Constructor(RotaryEmbedding, f"{_ROTATION} position_start"),
    Constructor(DynamicNTKScalingRotaryEmbedding, f"{_ROTATION} scaling_factor"),
    Constructor(
        Phi3LongRoPEScaledRotaryEmbedding,
        f"{_ROTATION} original_max_position_embeddings short_factor long_factor short_mscale long_mscale",
    ),
)

ATTENTION = Constructor(
    RadixAttention,
    "num_heads head_dim scaling num_kv_heads layer_id logit_cap v_head_dim sliding_window_size "
    "is_cross_attention attn_type use_irope quant_config prefix "
    # The layer deals with these before it calls the backend.
    "rotary_emb rope_output_dtype use_prefill_attention_wrapper graph_layer_id "
    # They tune SGLang's kernels.
    "allow_fused_kv_store num_splits pack_gqa strided_lse",
)
_ATTENTION_ATTRIBUTES = ATTENTION.known | {
    *("tp_q_head_num", "tp_k_head_num", "tp_v_head_num", "qk_head_dim", "training"),
    # They belong to a quantised cache.
    *("k_scale", "v_scale", "k_scale_float", "v_scale_float", "quant_method"),
}

ROUTER = Constructor(
    TopK,
    "top_k use_grouped_topk topk_group num_expert_group renormalize scoring_func correction_bias "
    "custom_routing_function routed_scaling_factor apply_routed_scaling_factor_on_output layer_id is_draft "
    # They tune SGLang's kernels, or concern shared experts that are fused, which is switched off.
    "quant_config output_format is_fp4_experts allow_routed_experts_capture sqrtsoftplus_log1p "
    "fused_gate_packed_ids fused_shared_experts_scaling_factor shared_experts",
)
_ROUTER_FIELDS = ROUTER.known | {"torch_native", "runner_backend", "routing_method_type"}

EXPERTS = Constructor(
    FusedMoE,
    "num_experts hidden_size intermediate_size top_k params_dtype activation is_gated gate_up_interleaved "
    "gemm1_alpha gemm1_beta gemm1_clamp_limit swiglu_limit with_bias apply_router_weight_on_input "
    "routed_scaling_factor "
    # The layer deals with these around its experts.
    "layer_id reduce_results quant_config quant_method prefix use_presharded_weights use_weight_loader_fused "
    # They tune SGLang's kernels.
    "inplace routing_method_type uses_expert_location serves_fused_mxfp4 allow_fp8_blockwise_tail "
    "enable_qwen35_fp8_deferred_finalize",
)
_EXPERT_FIELDS = EXPERTS.known | {
    *("num_local_experts", "intermediate_size_per_partition", "layer"),
    *("runner_backend", "silu_mul_keep_fp32"),
}


def check_attention(layer: Any, name: str) -> None:
    """Raises `UnsupportedError` if the model has changed an attribute of the layer that is not known."""
    defaults = vars(RadixAttention(1, 1, 1.0, 1, 0))
    changed = {
        attribute: value
        for attribute, default in defaults.items()
        if not attribute.startswith("_")
        and attribute not in _ATTENTION_ATTRIBUTES
        and (value := getattr(layer, attribute)) is not default
        and (default is None or value != default)
    }
    refuse_unknown(name, changed)


def check_router(config: TopKConfig, name: str) -> None:
    """Raises `UnsupportedError` if a `TopKConfig` has a field set that is not known."""
    refuse_unknown(name, _fields_set(config), _ROUTER_FIELDS)


def check_experts(config: MoeRunnerConfig, name: str) -> None:
    """Raises `UnsupportedError` if a `MoeRunnerConfig` has a field set that is not known."""
    refuse_unknown(name, _fields_set(config), _EXPERT_FIELDS)


def _fields_set(config: MoeRunnerConfig) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}
    # The number of fused shared experts is None by default, and 0 in a layer that has none.
    if not values.get("num_fused_shared_experts"):
        values.pop("num_fused_shared_experts", None)
    return given_arguments(type(config), **values)
