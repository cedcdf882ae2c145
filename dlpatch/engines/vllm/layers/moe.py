"""Mixtures of experts (MoE) on the kernels. Gates, shared experts, scaling and reductions stay vLLM's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast, get_args
from weakref import WeakSet

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dp_group, get_ep_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import _moe_forward
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.exchange import Exchange, exchange_among
from dlpatch.engines.shared.layers.experts import (
    ExpertsCall,
    float_op,
    plain_experts,
    weighting_inputs,
    with_biases,
)
from dlpatch.engines.shared.layers.interleaved import separate_gates
from dlpatch.engines.shared.quantised.load import QuantisedLoad, packing_of
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers import routing
from dlpatch.engines.vllm.layers.expert_activations import INTERLEAVED, clamp_of, plain_activation
from dlpatch.engines.vllm.pack import EXPERTS
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import ClampedExpertsSpec, Experts, ExpertsSpec, QuantisedExperts
from dlpatch.kernels.ops.activation import Activation
from dlpatch.kernels.ops.experts.exchange import ExchangeSpec

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

__all__ = ["CONSTRUCTORS", "bind_moe", "expect_experts", "float_method", "is_bound_with_its_moe", "is_moe"]

_SWIGLU = "swiglu_limit swiglu_alpha swiglu_beta"
# vLLM's factory passes each of its arguments to one of these, or to the runner, which stays vLLM's.
CONSTRUCTORS = (
    Constructor(
        RoutedExperts,
        f"layer_name params_dtype quant_config moe_config apply_router_weight_on_input {_SWIGLU} "
        "expert_map_manager expert_mapping ckpt_gate_proj_name ckpt_down_proj_name ckpt_up_proj_name "
        "is_fused_checkpoint_transposed "
        # The router gets these too.
        "renormalize use_grouped_topk num_expert_group topk_group custom_routing_function scoring_func "
        "routed_scaling_factor e_score_correction_bias hash_indices_table "
        # In 0.23, this class takes the arguments of all parts.
        "num_experts top_k hidden_size intermediate_size tp_size ep_size dp_size pcp_size prefix activation "
        "is_act_and_mul has_bias is_sequence_parallel n_shared_experts router_logits_dtype gate "
        "shared_experts shared_expert_gate routed_input_transform routed_output_transform "
        "apply_routed_scale_to_output zero_expert_type",
    ),
    Constructor(
        FusedMoEConfig,
        "num_experts experts_per_token hidden_dim hidden_dim_unpadded intermediate_size in_dtype device "
        "intermediate_size_per_partition intermediate_size_per_partition_unpadded num_local_experts "
        "num_logical_experts moe_parallel_config routing_method router_logits_dtype skip_final_all_reduce "
        f"has_bias activation is_act_and_mul activation_situ_beta activation_situ_linear_beta {_SWIGLU} "
        "is_lora_enabled has_hash_routing "
        # These choose or size vLLM's own kernels.
        "moe_backend max_num_tokens max_capture_size elastic_ep_max_dp_size require_decomposed_backend "
        "shared_expert_prefix",
    ),
    *routing.CONSTRUCTORS,
)

# The routers, weights and methods that `bind_moe` has dealt with. vLLM makes modules of them too.
_bound: WeakSet[Any] = WeakSet()


class _KernelMethod(UnquantizedFusedMoEMethod):
    kernel: ExpertsCall
    held: range
    #: None unless other ranks have other tokens.
    exchange: Exchange | None = None
    # Routing is a step of its own.
    is_monolithic = False

    # The runner computes the shared experts itself. It passes them only for kernels that can overlap them.
    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: SharedExperts,
        shared_experts_input: Any,
        **others: Any,
    ) -> Tensor:
        refuse_unknown(layer.layer_name, others)
        return self.run(layer, x, topk_weights, topk_ids)

    def run(self, layer: RoutedExperts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        packing = packing_of(layer)
        gate_up, down = (packing.gate_up, packing.down) if packing else (layer.w13_weight, layer.w2_weight)
        if self.exchange is None:
            return self.kernel(x, weights, ids, gate_up, down)
        counts = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
        return self.exchange(self.kernel, counts, x, weights, ids, gate_up, down)


def float_method(experts: Any) -> UnquantizedFusedMoEMethod:
    return UnquantizedFusedMoEMethod(experts.moe_config)


def expect_experts(load: QuantisedLoad, name: str, experts: Any) -> None:
    """Readies experts for quantised weights."""
    spec = experts.dlpatch_spec = _spec(experts, name)
    one_by_one = bool(_variant(experts) or compat.ADAPTS_EXPERTS.read(experts.moe_config))
    interleaved = experts.activation.value == INTERLEAVED and not one_by_one
    load.expect_experts(name, experts, (experts.w13_weight, experts.w2_weight), spec, one_by_one, interleaved)


def is_moe(module: Any) -> bool:
    return compat.moe_runner_and_experts(module) is not None


def is_bound_with_its_moe(module: Any) -> bool:
    return module in _bound


def bind_moe(layer: Layer) -> PlainTorch | None:
    EXPERTS.require()
    found = compat.moe_runner_and_experts(layer.module)
    assert found is not None
    runner: MoERunner = found[0]
    experts, router = found[1], layer.module.router
    for constructor in CONSTRUCTORS:
        for part in (router, experts, experts.moe_config):
            constructor.check(part, layer.name)
    # vLLM calls it as a custom op, for torch.compile. That would hide the kernels from a graph.
    runner._forward_entry = _moe_forward
    copies = 0
    if get_current_vllm_config().parallel_config.enable_eplb:
        from dlpatch.engines.vllm.layers.balancing import bind_mapping

        copies = bind_mapping(router, experts)
    of_router, of_experts = routing.bind_router(router, layer, copies), _bind_experts(experts, layer)
    if experts.moe_config.dp_size > 1 or experts.moe_config.is_sequence_parallel:
        _bind_exchange(experts, router, layer)
    if compat.ADAPTS_EXPERTS.read(experts.moe_config):
        from dlpatch.engines.vllm.layers.adapted_experts import allow_adapters

        allow_adapters(runner, experts, partial(_in_torch, experts, layer.name))
    _bound.update((router, experts, experts.quant_method))
    return of_experts or of_router


def _bind_experts(experts: RoutedExperts, layer: Layer) -> PlainTorch | None:
    if type(experts.quant_method) is not UnquantizedFusedMoEMethod:
        SUPPORT.refuse_op(f"experts that compute with {type(experts.quant_method).__name__}", layer.name)
    packing, method = packing_of(experts), experts.quant_method
    spec = vars(experts).get("dlpatch_spec") or _spec(experts, layer.name)
    method.__class__, method.held = _KernelMethod, spec.held
    if variant := _variant(experts):
        method.kernel = _in_torch(experts, layer.name)
        return PlainTorch(Experts.name, f"the op has no experts with {variant}")
    kernel: Any = packing.kernel if packing else layer.context.build(float_op(spec), spec)
    first_bias, second_bias = _biases(experts)
    if experts.activation.value == INTERLEAVED:
        separate_gates(experts.w13_weight, first_bias)
    if first_bias is not None:
        unbiased = torch.zeros_like(experts.w2_bias)
        kernel = with_biases(kernel, first_bias, unbiased if second_bias is None else second_bias)
    method.kernel = _weighted(kernel, experts)
    if packing and compat.ADAPTS_EXPERTS.read(experts.moe_config):
        return PlainTorch(QuantisedExperts.name, "with LoRA, quantised experts run one by one")
    return None


def _bind_exchange(experts: RoutedExperts, router: BaseRouter, layer: Layer) -> None:
    method, config = cast(_KernelMethod, experts.quant_method), experts.moe_config
    # A sequence-parallel layer deals a replica's tokens to its tensor-parallel ranks. In any other, those
    # ranks have the same tokens, and vLLM adds up their results afterwards.
    peers = get_ep_group() if config.is_sequence_parallel else get_dp_group()
    spec = ExchangeSpec(
        dtype=layer.dtype,
        experts=experts.global_num_experts,
        hidden_size=config.hidden_dim,
        top_k=config.experts_per_token,
        ranks=peers.world_size,
        divided=config.ep_size == peers.world_size and experts.global_num_experts % peers.world_size == 0,
        repeats=routing.may_repeat(router),
        weights_inputs=bool(experts.apply_router_weight_on_input),
    )
    method.exchange = exchange_among(layer.context, spec, peers.device_group, peers.cpu_group)


def _spec(experts: RoutedExperts, layer_name: str) -> ExpertsSpec:
    _, hidden_size, intermediate_size = experts.w2_weight.shape
    spec = ExpertsSpec(
        dtype=experts.w2_weight.dtype,
        experts=experts.global_num_experts,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        activation=experts.activation.value,
        local=_local_range(experts.expert_map, layer_name),
    )
    if (clamp := clamp_of(experts.activation.value, experts.moe_config)) is None:
        return spec
    fields = vars(replace(spec, activation="silu"))
    return ClampedExpertsSpec(**fields, **clamp, biased=experts.moe_config.has_bias)


def _variant(experts: RoutedExperts) -> str:
    """Names what these experts have beyond the op."""
    config, activation = experts.moe_config, experts.activation.value
    if clamp_of(activation, config):
        # An adapter's rows are in the checkpoint's order.
        is_adapted = activation == INTERLEAVED and compat.ADAPTS_EXPERTS.read(config)
        return "LoRA on interleaved gates" if is_adapted else ""
    beyond_the_op = {
        "biases": config.has_bias,
        "a clamped activation": config.swiglu_limit,
        f"the activation {activation}": activation not in get_args(Activation),
    }
    return " and ".join(name for name, is_present in beyond_the_op.items() if is_present)


def _in_torch(experts: RoutedExperts, layer_name: str, changes: Sequence[Any] = ()) -> ExpertsCall:
    function = plain_activation(experts.activation.value, experts.moe_config)
    if function is None:
        SUPPORT.refuse_op(f"experts with the activation {experts.activation.value}", layer_name)
    held = cast(_KernelMethod, experts.quant_method).held
    return _weighted(plain_experts(held, function, *_biases(experts), changes=changes), experts)


def _weighted(kernel: ExpertsCall, experts: RoutedExperts) -> ExpertsCall:
    return weighting_inputs(kernel) if experts.apply_router_weight_on_input else kernel


def _biases(experts: RoutedExperts) -> tuple[Tensor | None, Tensor | None]:
    if not experts.moe_config.has_bias:
        return None, None
    # The ranks' results are added up, so only one of them may add the second bias.
    return experts.w13_bias, experts.w2_bias if experts.moe_config.tp_rank == 0 else None


def _local_range(expert_map: Tensor | None, layer_name: str) -> tuple[int, int] | None:
    """Returns the range of experts that this rank holds, or None if it holds all."""
    if expert_map is None:
        return None
    local = [expert for expert, index in enumerate(expert_map.tolist()) if index >= 0]
    if local[-1] - local[0] >= len(local):
        SUPPORT.refuse_op("experts that are placed round robin", layer_name)
    return local[0], local[-1] + 1
