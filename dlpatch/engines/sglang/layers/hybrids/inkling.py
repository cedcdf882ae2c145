"""Inkling: short convolutions, attention with a bias by distance, and shared experts that compete."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.models.inkling_common.attn import InklingAttention, RelLogitsProj
from sglang.srt.models.inkling_common.dense_mlp import InklingBatchDenseMLP, InklingSwiglu
from sglang.srt.models.inkling_common.moe import InklingGate, InklingMoE
from sglang.srt.models.inkling_common.sconv import ShortConvolution
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.sglang.layers.caches import FULL, WINDOW, ModelCaches, caches_of
from dlpatch.engines.sglang.layers.hybrids.parts import KeysAndValues
from dlpatch.engines.sglang.layers.recurrent.backend import state_batch
from dlpatch.engines.sglang.layers.recurrent.convolutions import linear_convolution
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.arguments import Constructor
from dlpatch.engines.shared.layers.binder import Binding, Layer, PlainTorch, exactly, needs_no_kernel
from dlpatch.engines.shared.layers.elementwise import GatedActivation
from dlpatch.engines.shared.layers.interleaved import separate_gates
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

__all__ = ["bindings"]

_CONVOLUTION = Constructor(ShortConvolution, "hidden_size kernel_size sconv_type layer_id tp_rank")
_ATTENTION = Constructor(
    InklingAttention,
    "hidden_size num_heads num_kv_heads head_dim d_rel rel_extent local_extent norm_eps is_local layer_id "
    "q_bias o_bias kv_conv sconv_kernel_size quant_config prefix alt_stream",
)


def bindings(config: ModelConfig) -> list[Binding]:
    caches = caches_of(config)
    return [
        Binding(exactly(ShortConvolution), partial(_bind_convolution, caches), constructors=[_CONVOLUTION]),
        Binding(exactly(InklingAttention), partial(_bind_attention, config), constructors=[_ATTENTION]),
        Binding(exactly(InklingSwiglu), _bind_activation),
        Binding(exactly(InklingMoE), _bind_mixture),
        needs_no_kernel(RelLogitsProj, InklingGate, InklingBatchDenseMLP),
    ]


def _bind_convolution(caches: ModelCaches, layer: Layer) -> None:
    module: ShortConvolution = layer.module
    channels, _, width = module.weight.shape
    convolve = linear_convolution(layer, channels, width)
    state = caches.new_state(convolve.rows)

    def forward(hidden_states: Tensor, positions: Tensor, forward_batch: Any) -> Tensor:
        return hidden_states + convolve(hidden_states, module.weight, None, state.tensors[0], state_batch())

    layer.module.forward = forward


def _bind_attention(config: ModelConfig, layer: Layer) -> None:
    module: InklingAttention = layer.module
    group = WINDOW if module.is_local and config.is_hybrid_swa else FULL
    cache = KeysAndValues(caches_of(config), layer, module.attn, group)
    spec = contracts.RelativeAttentionSpec(
        **cache.sizes, rank=module.d_rel, extent=module.rel_extent, sliding_window=module.local_extent
    )
    attend = layer.context.build(contracts.RelativeAttention, spec)

    def forward(
        x: Tensor, positions: Tensor, forward_batch: Any, *, log_scaling_tau: Tensor | None, reduce: bool
    ) -> Any:
        query, key, value, relative = module._project_qkvr(x)
        if module.kv_conv:
            key = module.k_sconv(key, positions, forward_batch)
            value = module.v_sconv(value, positions, forward_batch)
        query = module.q_norm(query.unflatten(-1, (spec.heads, -1)))
        keys, values, batch = cache.write(module.k_norm(key.unflatten(-1, (spec.kv_heads, -1))), value)
        relative = relative.unflatten(-1, (spec.heads, -1))
        if log_scaling_tau is not None and not module.is_local:
            query, relative = (
                (each * log_scaling_tau.view(-1, 1, 1)).to(x.dtype) for each in (query, relative)
            )
        output = attend(query, keys, values, relative, module.rel_logits_proj.proj, None, batch)
        return _summed(module.wo_ud(output.flatten(1))[0], reduce)

    layer.module.forward = forward


def _summed(part: Tensor, reduce: bool) -> Any:
    return tensor_model_parallel_all_reduce(part) if reduce else part


def _bind_activation(layer: Layer) -> None:
    gated, alternates = GatedActivation(layer.context, "silu"), layer.module.interleaved
    layer.module.forward = lambda x: gated(torch.cat((x[..., ::2], x[..., 1::2]), -1) if alternates else x)


def _bind_mixture(layer: Layer) -> PlainTorch:
    module: InklingMoE = layer.module
    gate, shared = module.gate, module.shared_experts
    if not (
        type(shared) is InklingBatchDenseMLP and gate.norm_after_topk and gate.gate_activation == "sigmoid"
    ):
        SUPPORT.refuse_op("a router other than that of the published Inkling", layer.name)
    count, hidden_size, width = shared.w2_weight.shape
    spec = contracts.ExpertsSpec(
        dtype=layer.dtype, experts=count, hidden_size=hidden_size, intermediate_size=width
    )
    run_shared, routed = layer.context.build(contracts.Experts, spec), gate.n_routed_experts
    every = torch.arange(count, dtype=torch.int32, device=gate.weight.device)
    separate_gates(shared.w13_weight)

    def forward(x: Tensor, forward_batch: Any = None, reduce: bool = True) -> Any:
        logits = functional.linear(x.float(), gate.weight[: routed + count].float())
        scores = logits[:, :routed].sigmoid()
        ids = (scores if gate.bias is None else scores + gate.bias).topk(gate.topk).indices
        shares = functional.logsigmoid(torch.cat((logits.gather(1, ids), logits[:, routed:]), 1)).softmax(-1)
        shares = shares * (
            gate.route_scale if gate.global_scale is None else gate.route_scale * gate.global_scale
        )
        own, of_shared = (each.contiguous() for each in shares.split_with_sizes([gate.topk, count], 1))
        total = run_shared(x, of_shared, every.repeat(len(x), 1), shared.w13_weight, shared.w2_weight)
        return _summed(total + module.experts(x, StandardTopKOutput(own, ids, logits)), reduce)

    layer.module.forward = forward
    return PlainTorch(contracts.MoeRouting.name, "the shared experts compete with the routed ones")
