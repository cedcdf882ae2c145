"""Kimi-Linear's gated delta layer, in which each channel of a key has its own decay."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.third_party.flash_linear_attention.ops.kda import FusedRMSNormGated

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer, exactly
from dlpatch.engines.vllm.layers.recurrent.delta import delta_rule
from dlpatch.engines.vllm.layers.recurrent.states import chain, has_float32_state
from dlpatch.kernels.contracts import GatedDeltaSpec, GatedNormSpec, GatedRmsNorm

__all__ = ["BINDINGS"]


def _bind_kimi_delta(layer: Layer) -> None:
    module: KimiGatedDeltaNetAttention = layer.module
    heads, size = module.local_num_heads, module.head_dim
    spec = GatedDeltaSpec(
        dtype=layer.dtype,
        chain=chain(),
        key_heads=heads,
        value_heads=heads,
        key_dim=size,
        value_dim=size,
        float32_state=has_float32_state(layer),
        decay_by_channel=True,
        decay_floor=module.gate_lower_bound,
    )
    run, width = delta_rule(layer, spec), heads * size
    # vLLM leaves this norm at its class's default, whatever the config says.
    module.o_norm.eps = module.layer_norm_epsilon

    def forward(hidden_states: Tensor, positions: Tensor, **others: Any) -> Any:
        refuse_unknown(layer.name, others)
        projected = module.in_proj_qkvgfab(hidden_states)[0]
        if module.use_full_rank_gate:
            widths = [3 * width, width, size, heads, module.in_proj_padding]
            mixed, gate, forget, beta, _ = projected.split_with_sizes(widths, -1)
        else:
            mixed, beta, forget = projected.split_with_sizes([3 * width, heads, size], -1)
            gate = module.g_b_proj(module.g_a_proj(hidden_states)[0])[0]
        output = run(mixed, module.f_b_proj(forget)[0], beta)
        return module.o_proj(module.o_norm(output, gate.view(output.shape)).flatten(1))[0]

    module.forward = forward


def _bind_norm(layer: Layer) -> None:
    module: FusedRMSNormGated = layer.module
    spec = GatedNormSpec(
        dtype=layer.dtype,
        size=module.hidden_size,
        eps=module.eps,
        activation="sigmoid" if module.activation == "sigmoid" else "silu",
    )
    norm = layer.context.build(GatedRmsNorm, spec)

    def forward(x: Tensor, g: Tensor, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        return norm(x, g, module.weight)

    module.forward = forward


BINDINGS = (
    Binding(
        exactly(KimiGatedDeltaNetAttention),
        _bind_kimi_delta,
        constructors=[Constructor(KimiGatedDeltaNetAttention, "config vllm_config prefix")],
    ),
    Binding(
        exactly(FusedRMSNormGated),
        _bind_norm,
        constructors=[
            Constructor(FusedRMSNormGated, "hidden_size eps activation device dtype enforce_enable")
        ],
    ),
)
