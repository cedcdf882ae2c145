"""Expert load balancing (EPLB), and the records of routing. SGLang plans, counts and moves the experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.eplb.expert_location_dispatch import topk_ids_logical_to_physical
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import capture_routed_experts_if_allowed, resolve_routing_inputs
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.quantised.load import packing_of

if TYPE_CHECKING:
    from sglang.srt.layers.moe.topk import TopK

__all__ = ["check_movable", "expert_rows", "placing"]

_LEAVE_OUT = "Leave out `--enable-eplb`."


def placing(router: TopK) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Returns what follows a router's choice: it is noted, and each expert becomes one of its copies."""

    def place(ids: Tensor, unpadded: Tensor | None) -> Tensor:
        unpadded, places = resolve_routing_inputs(
            layer_id=router.layer_id, is_draft=router.is_draft, num_token_non_padded=unpadded
        )
        capture_routed_experts_if_allowed(router.topk_config, router.layer_id, ids)
        if places is not None:
            # The tokens take the copies in turn, because a graph would repeat its random numbers.
            ids = topk_ids_logical_to_physical(ids, replace(places, rank_invariant=True))
        if records_load:
            rows = torch.arange(len(ids), device=ids.device)[:, None]
            counted = ids if unpadded is None else ids.masked_fill(rows >= unpadded, -1)
            get_global_expert_distribution_recorder().on_select_experts(topk_ids=counted)
        return ids

    records_load = get_exec().moe.expert_distribution_recorder_mode is not None and not router.is_draft
    return place


def expert_rows(model: torch.nn.Module) -> dict[int, list[Tensor]]:
    """Returns, by layer, views of all that the kernels read of the experts, with a row of bytes for each."""
    layers = (module for module in model.modules() if isinstance(module, FusedMoE))
    return {layer.layer_id: _rows(layer) for layer in layers if layer.uses_expert_location}


def _rows(layer: FusedMoE) -> list[Tensor]:
    packing = packing_of(layer)
    weights: Any = packing.by_expert if packing else (layer.w13_weight, layer.w2_weight)
    if weights is None:
        SUPPORT.refuse(f"balancing the experts of {layer.layer_name}, which are not packed alike", _LEAVE_OUT)
    biases = (layer.w13_weight_bias, layer.w2_weight_bias) if layer.with_bias else ()
    return [x.data.view(len(x), -1).view(torch.uint8) for x in (*weights, *biases) if x.numel()]


def check_movable(model: torch.nn.Module) -> None:
    """Raises `UnsupportedError` if SGLang could not move this model's experts."""
    if not hasattr(model, "routed_experts_weights_of_layer"):
        SUPPORT.refuse("expert load balancing in a model for which SGLang has none", _LEAVE_OUT)
    # SGLang passes every layer through buffers of the first one's shapes.
    if len({tuple(rows.shape for rows in layer) for layer in expert_rows(model).values()}) > 1:
        SUPPORT.refuse("balancing experts whose format differs between layers", _LEAVE_OUT)
