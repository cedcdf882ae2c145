"""The differences between lmdeploy's releases that lie inside a patch or a layer, each with its range.

A difference in a patch's target is not here. It is a separate declaration with its own `versions`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

__all__ = [
    "NEWER_CONFIG_FIELDS",
    "announce_request",
    "awaits_handshake",
    "builder_arguments",
    "capacity_check_name",
    "forget_pending_cancel",
    "free_and_block_bytes",
    "has_own_cache_rules",
    "kernel_block_size",
    "may_advance_grammars",
    "moe_gate_computes_logits",
    "moe_gate_routes",
    "release_blocks",
    "serves_text_alone",
    "set_padding",
    "step_is_prefill",
]

#: The fields of `PytorchEngineConfig` that the adapter reads and older releases lack, with their ranges.
NEWER_CONFIG_FIELDS = {"kernel_block_size": ">=0.13", "kv_transfer_config": ">=0.17"}

# From 0.18 on a layer describes its op by a spec. These fields have other names than the builders' arguments.
_SPEC_FIELDS = {"output_dtype": "dtype", "top_k_group": "topk_group"}
_PAGED_ATTENTION_SPEC_FIELDS = {"head_dim": "head_size", "v_head_dim": "v_head_size"}


def builder_arguments(op: str, spec: object) -> dict[str, Any]:
    """Returns the fields of a build spec (from 0.18) under the names that builders use (before 0.18)."""
    names = _PAGED_ATTENTION_SPEC_FIELDS if op == "PagedAttention" else _SPEC_FIELDS
    return {names.get(field, field): value for field, value in vars(spec).items()}


def kernel_block_size(config: Any) -> int:
    """Returns the block size that kernels see. From 0.13 on it may be smaller than the scheduler's."""
    return int(getattr(config, "kernel_block_size", config.block_size))


def free_and_block_bytes(free: Any, block: Any) -> tuple[int, int]:
    """Returns the least free memory and the largest block of any rank, from what the executor measured.

    Both are numbers before 0.13. Then the memory is a list, and from 0.18 on the blocks are too.
    """
    if isinstance(block, int):
        return int(free), block
    return min(free), max(each.total for each in (block if isinstance(block, list) else [block]))


def has_own_cache_rules(model_config: Any) -> bool:
    """Tells whether the model adjusts the cache's config itself, which is possible from 0.15 on."""
    return getattr(model_config, "update_cache_config_func", None) is not None


def capacity_check_name(eviction_helper: object) -> str:
    """Returns the name of the method that makes room for a sequence. It is `evict_for_seq` before 0.18."""
    is_older = hasattr(eviction_helper, "evict_for_seq") and not hasattr(
        eviction_helper, "try_make_capacity_for"
    )
    return "evict_for_seq" if is_older else "try_make_capacity_for"


def may_advance_grammars(logits_processor: object) -> bool:
    """Tells whether the step has grammars. Before 0.14, the `sampling` method advances them."""
    return bool(getattr(logits_processor, "guided_processors", None))


def awaits_handshake(connection_class: Any) -> bool:
    """Tells whether the engine awaits `p2p_initialize`, as it does before 0.12."""
    return inspect.iscoroutinefunction(connection_class.p2p_initialize)


def announce_request(arguments: Mapping[str, Any]) -> None:
    """Tells the caller of `async_stream_infer` that its request has arrived. It waits for that from 0.13."""
    if notify := arguments.get("notify_add_msg_func"):
        notify()


def forget_pending_cancel(engine: object, session_id: int) -> None:
    """Removes a session from those whose cancellation waits for their start. They are kept from 0.13 on."""
    getattr(engine, "pending_cancel_sessions", set()).discard(session_id)


def moe_gate_computes_logits(gate: object) -> bool:
    """Tells whether DeepSeek's gate computes the router's logits itself. From 0.17 on a child layer does."""
    return not hasattr(gate, "router_gemm")


def moe_gate_routes(gate: Any) -> bool:
    """Tells whether DeepSeek-V3's gate chooses the experts itself. From 0.12.1 on a child layer does."""
    return gate.topk_method == "noaux_tc" and not hasattr(gate, "noaux_tc_router")


def serves_text_alone(config: object) -> bool:
    """Tells whether the vision tower is left out. Older releases call that `disable_vision_encoder`."""
    return any(getattr(config, name, False) for name in ("language_model_only", "disable_vision_encoder"))


def set_padding(holder: object, token: int) -> None:
    """Sets the id that pads rows of token ids. From 0.13 on, the worker's inputs have a copy of their own."""
    setattr(holder, "pad_token_id" if hasattr(holder, "pad_token_id") else "_pad_token_id", token)


def release_blocks(seq: Any) -> None:
    """Frees a sequence's cache, so that it is computed anew. The method is `free` before 0.18."""
    (getattr(seq.state, "release_paging_resources", None) or seq.state.free)()


def step_is_prefill(step: Mapping[str, Any] | None) -> bool:
    """Tells whether the scheduler has made a prefill. From 0.12 on, a decode step has no `inputs`."""
    return step is not None and step["inputs"] is not None and not step["inputs"].is_decoding
