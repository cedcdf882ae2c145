"""Patches that give a rotary embedding the angles that its config asks for, as transformers does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler

    from dlpatch.engines.sglang.layers.attention import KernelAttentionBackend
    from dlpatch.engines.sglang.layers.rotary import LengthScaling

__all__ = ["is_at_switch"]

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_OWN_LENGTH = "SGLang scales each sequence by its own length."
_SCALED = ("linear", "dynamic", "yarn", "llama3", "longrope")


def _kind(parameters: dict[str, Any]) -> str | None:
    return parameters.get("rope_type", parameters.get("type"))


@pack.wrap(
    "sglang.srt.layers.rotary_embedding.factory:get_rope",
    reason="SGLang ignores the `attention_factor` of YaRN and LongRoPE, and LongRoPE's `factor`.",
    remove_when="get_rope reads these keys.",
)
def honour_attention_factor(
    original: Callable[..., Any],
    head_size: int,
    rotary_dim: int,
    max_position: int,
    base: float,
    is_neox_style: bool = True,
    rope_scaling: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    rope_scaling = rope_scaling and _in_sglangs_keys(rope_scaling, max_position)
    return original(head_size, rotary_dim, max_position, base, is_neox_style, rope_scaling, *args, **kwargs)


def _in_sglangs_keys(parameters: dict[str, Any], max_position: int) -> dict[str, Any]:
    kind, factor, scale = _kind(parameters), parameters.get("factor"), parameters.get("attention_factor")
    if kind in ("yarn", "deepseek_yarn") and scale is not None:
        # SGLang multiplies `attn_factor` by a ratio, which is 1 if these two are equal.
        return parameters | {"attn_factor": scale, "mscale": 1.0, "mscale_all_dim": 1.0}
    if kind == "longrope" and (scale or factor):
        trained_length = parameters.get("original_max_position_embeddings", max_position)
        scale = scale or math.sqrt(1 + math.log(max(factor or 1, 1)) / math.log(trained_length))
        return {"short_mscale": scale, "long_mscale": scale} | parameters
    return parameters


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    reason="Several models build their rotary embedding without the scaling of their config.",
    remove_when="Every model passes its config's scaling to get_rope.",
)
def honour_rotary_scaling(
    original: Callable[..., Any], model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding, get_rope

    model, config = original(model_config, *args, **kwargs), model_config.hf_text_config
    parameters = getattr(config, "rope_parameters", None) or {}
    holders = [module for module in model.modules() if getattr(module, "rotary_emb", None) is not None]
    # A model that scales some of its layers has chosen not to scale the others.
    if _kind(parameters) in _SCALED and all(type(each.rotary_emb) is RotaryEmbedding for each in holders):
        for holder in holders:
            plain = holder.rotary_emb
            sizes = (plain.head_size, plain.rotary_dim, config.max_position_embeddings)
            holder.rotary_emb = get_rope(*sizes, plain.base, plain.is_neox_style, parameters, plain.dtype)
    return model


def _length(request: Req) -> int:
    return len(request.origin_input_ids) + len(request.output_ids)


@pack.wrap(
    f"{_SCHEDULER}._add_request_to_queue",
    reason="Requests share cached keys though their lengths give them different angles.",
    remove_when=_OWN_LENGTH,
)
def share_keys_by_angles(
    original: Callable[..., None], self: Scheduler, req: Req, *args: Any, **kwargs: Any
) -> None:
    if scaling := _scaling(self):
        if scaling.is_long_rope:
            angles = int(_length(req) > scaling.trained_length)
        else:
            angles = max(len(req.origin_input_ids), scaling.trained_length)
        # Only requests with the same key share a prefix.
        key, tag = req.extra_key or "", f"|angles {angles}"
        req.extra_key = key if key.endswith(tag) else key + tag
    original(self, req, *args, **kwargs)


def _scaling(scheduler: Scheduler) -> LengthScaling | None:
    return cast("KernelAttentionBackend", scheduler.tp_worker.model_runner.attn_backend).length_scaling


def is_at_switch(scheduler: Scheduler, batch: ScheduleBatch) -> bool:
    """Says whether a token in flight decides if a request of the batch is due for LongRoPE's other angles."""
    scaling = _scaling(scheduler)
    if not (scaling and scaling.is_long_rope):
        return False
    return any(0 <= _length(request) - scaling.trained_length <= 1 for request in batch.reqs)


def _recompute_outgrown(scheduler: Scheduler, batch: ScheduleBatch, retract: Callable[[int], Any]) -> None:
    scaling = _scaling(scheduler)
    if not (scaling and scaling.is_long_rope):
        return
    outgrown = {
        index: request
        for index, request in enumerate(batch.reqs)
        if _length(request) == scaling.trained_length + 1 and not request.finished()
    }
    if not outgrown:
        return
    for index in outgrown:
        retract(index)
    batch.filter_batch(keep_indices=[index for index in range(len(batch.reqs)) if index not in outgrown])
    batch.batch_is_full = False
    for request in outgrown.values():
        scheduler._add_request_to_queue(request, is_retracted=True)


_OUTGROWS = "An answer that outgrows LongRoPE's first set of angles still reads keys that were made with it."
_RECOMPUTES = "SGLang computes such a sequence again."


# Either of the two methods may be the one that puts the running requests into a step.
@pack.wrap(f"{_SCHEDULER}.get_new_batch_prefill", versions=">=1", reason=_OUTGROWS, remove_when=_RECOMPUTES)
@pack.wrap(f"{_SCHEDULER}.update_running_batch", versions=">=1", reason=_OUTGROWS, remove_when=_RECOMPUTES)
def recompute_with_long_angles(
    original: Callable[..., Any], self: Scheduler, *args: Any, **kwargs: Any
) -> Any:
    (batch,) = (*args, *kwargs.values())

    def retract(index: int) -> None:
        self.request_retirer.retract(batch.reqs[index], evict_for_req_count=0, offload_kv=False)

    _recompute_outgrown(self, batch, retract)
    return original(self, batch)


@pack.wrap(f"{_SCHEDULER}.get_new_batch_prefill", versions="<1", reason=_OUTGROWS, remove_when=_RECOMPUTES)
@pack.wrap(f"{_SCHEDULER}.update_running_batch", versions="<1", reason=_OUTGROWS, remove_when=_RECOMPUTES)
def release_for_long_angles(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    (batch,) = (*args, *kwargs.values())
    _recompute_outgrown(self, batch, lambda index: batch.release_req(index, 0, offload_kv=False))
    return original(self, batch)
