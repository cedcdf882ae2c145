"""The gated delta layer of Qwen3-Next, Qwen3.5 and the models that build on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    ChunkGatedDeltaRule,
    QwenGatedDeltaNetAttention,
)

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer, needs_no_kernel
from dlpatch.engines.shared.layers.recurrent import DeltaMixer
from dlpatch.engines.vllm.layers.recurrent.states import chain, has_float32_state, require_silu
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.kernels.contracts import GatedDeltaSpec

__all__ = ["BINDINGS", "delta_rule"]

_CONSTRUCTOR = Constructor(
    QwenGatedDeltaNetAttention,
    "config vllm_config prefix gqa_interleaved_layout reduce_results norm_eps a_log_dtype "
    # These two only choose among vLLM's own kernels.
    "overlap_ba_proj fused_gdn_gated_rms_norm",
)


def delta_rule(layer: Layer, spec: GatedDeltaSpec) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Gives a layer its states. The result takes query, key and value side by side, then dt and beta."""
    module, conv = layer.module, layer.module.conv1d
    require_silu(layer, module.activation)
    mixer = DeltaMixer(layer.context, spec, conv.weight.shape[-1])
    module.dlpatch_states = mixer.rows

    def run(mixed: Tensor, dt: Tensor, beta: Tensor) -> Tensor:
        return mixer(
            mixed,
            dt,
            beta,
            conv_weight=conv.weight,
            conv_bias=conv.bias,
            a_log=module.A_log,
            dt_bias=module.dt_bias,
            states=module.kv_cache,
            batch=batch_of(module),
        )

    return run


def _is_qwen_delta(module: Any) -> bool:
    """Matches a subclass only if it computes the same."""
    return isinstance(module, QwenGatedDeltaNetAttention) and (
        type(module).forward is QwenGatedDeltaNetAttention.forward
        or type(module).__name__ == "OlmoHybridGatedDeltaNetAttention"
    )


def _bind_qwen_delta(layer: Layer) -> None:
    module: QwenGatedDeltaNetAttention = layer.module
    spec = GatedDeltaSpec(
        dtype=layer.dtype,
        chain=chain(),
        key_heads=module.num_k_heads // module.tp_size,
        value_heads=module.num_v_heads // module.tp_size,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        float32_state=has_float32_state(layer),
        beta_scale=module.beta_scale,
    )
    run = delta_rule(layer, spec)
    widths = [module.conv_dim // module.tp_size, module.value_dim // module.tp_size]

    def forward(hidden_states: Tensor, **others: Any) -> Any:
        refuse_unknown(layer.name, others)
        projected, gates = module.in_proj_qkvz(hidden_states)[0], module.in_proj_ba(hidden_states)[0]
        if module.gqa_interleaved_layout:
            *parts, gate, beta, dt = module.fix_query_key_value_ordering(projected, gates)
            mixed = torch.cat([part.flatten(1) for part in parts], -1)
        else:
            mixed, gate = projected.split_with_sizes(widths, -1)
            beta, dt = module.split_ba(gates)
        output = run(mixed, dt, beta)
        return module._output_projection(output, gate.view(output.shape))

    module.forward = forward


BINDINGS = (
    Binding(_is_qwen_delta, _bind_qwen_delta, constructors=[_CONSTRUCTOR]),
    # It only chooses among vLLM's own kernels, and is never called.
    needs_no_kernel(ChunkGatedDeltaRule),
)
