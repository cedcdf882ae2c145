"""Expert load balancing (EPLB). vLLM plans it, and moves the rows that the kernels read."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from dlpatch.engines.shared.quantised.load import packing_of
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.layouts import restore_layouts

if TYPE_CHECKING:
    from vllm.distributed.eplb.eplb_state import EplbLayerState, EplbState
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

__all__ = ["bind_mapping", "expert_rows", "physical_experts", "redundant_experts", "serve_rebalancing"]

_LEAVE_OUT = "Leave out `enable_eplb`."


def bind_mapping(router: BaseRouter, experts: RoutedExperts) -> int:
    """Makes the router name physical experts, and returns how many of those are redundant."""
    if router.eplb_state is None:
        return 0
    # Without CUDA, vLLM's own mapping returns the ids as they are.
    router._apply_eplb_mapping = partial(physical_experts, router.eplb_state)
    return redundant_experts(experts)


def redundant_experts(model: torch.nn.Module) -> int:
    configs = (module.moe_config for module in model.modules() if isinstance(module, RoutedExperts))
    balanced = (config for config in configs if config.moe_parallel_config.enable_eplb)
    return next((int(config.num_experts - config.num_logical_experts) for config in balanced), 0)


def physical_experts(state: EplbLayerState, ids: Tensor) -> Tensor:
    """Returns the copy of each chosen expert that serves the token, and counts the load of each copy.

    The tokens take the copies in turn, so tensor-parallel ranks that have the same tokens agree.
    """
    rows, chosen = torch.arange(len(ids), device=ids.device)[:, None], ids.flatten().long()
    copies = state.logical_replica_count.index_select(0, chosen).view(ids.shape)
    places = state.logical_to_physical_map.index_select(0, chosen)
    physical: Tensor = places.gather(1, (rows % copies).view(-1, 1)).view(ids.shape)
    counts = (rows < state.num_unpadded_tokens_tensors[0]) & state.should_record_tensor
    load = state.expert_load_view
    load.scatter_add_(0, physical.flatten(), counts.expand(ids.shape).flatten().to(load.dtype))
    return physical.to(ids.dtype)


def expert_rows(experts: RoutedExperts) -> list[Tensor]:
    """Returns views of all that the kernels read of the experts, each with a row of bytes for an expert."""
    packing = packing_of(experts)
    tensors = packing.by_expert if packing else (experts.w13_weight, experts.w2_weight)
    if tensors is None:
        SUPPORT.refuse(
            f"balancing the experts of {experts.layer_name}, which are not packed alike", _LEAVE_OUT
        )
    if experts.moe_config.has_bias:
        tensors = (*tensors, experts.w13_bias, experts.w2_bias)
    return [tensor.data.view(len(tensor), -1).view(torch.uint8) for tensor in tensors if tensor.numel()]


def serve_rebalancing(state: EplbState, forget_weights: Callable[[], None]) -> None:
    """Readies the weights before each rebalance. Raises `UnsupportedError` if they cannot be moved."""
    models = [each.model for each in state.model_states.values()]
    if not models:
        SUPPORT.refuse("expert load balancing in a model for which vLLM has none", _LEAVE_OUT)
    for model in models:
        # vLLM passes every layer through buffers of the first one's shapes.
        if len({tuple(rows.shape for rows in layer) for layer in model.expert_weights}) > 1:
            SUPPORT.refuse("balancing experts whose format differs between layers", _LEAVE_OUT)
    rearrange = state.rearrange

    def rearrange_plain_weights(*args: Any, **kwargs: Any) -> Any:
        # A device's own layout, or a sleep, has put the weights into other memory than vLLM has noted.
        restore_layouts()
        forget_weights()
        for model in models:
            model.expert_weights[:] = [layer.get_expert_weights() for layer in model.moe_layers]
        return rearrange(*args, **kwargs)

    state.rearrange = rearrange_plain_weights
