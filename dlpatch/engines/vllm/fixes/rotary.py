"""Keeps rotary embeddings right when they are scaled, by an override or by the length of the sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm import rope_lengths
from dlpatch.engines.vllm.pack import pack

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

_WHEN_BY_REQUEST = "vLLM scales a rotary embedding by each request's own length."


@pack.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.add_request",
    reason="Under LongRoPE and dynamic NTK scaling, one prefix has other keys in a longer request.",
    remove_when=_WHEN_BY_REQUEST,
)
def separate_rope_scales(original: Callable[..., None], self: Scheduler, request: Request) -> None:
    if rule := rope_lengths.length_rule(self.vllm_config.model_config.hf_text_config):
        rope_lengths.salt_cache(request, rule)
    original(self, request)


@pack.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    # Other wrappers look at the running requests.
    order=-1,
    reason="When a request outgrows LongRoPE's short factors, its cached keys are no longer right.",
    remove_when=_WHEN_BY_REQUEST,
)
def recompute_at_rope_switch(original: Callable[..., Any], self: Scheduler, *args: Any, **kwargs: Any) -> Any:
    # Only a request that `separate_rope_scales` has marked can outgrow its scale.
    if self.running and hasattr(self.running[0], "dlpatch_rope_rule"):
        rope_lengths.restart_outgrown(self, self.running[0].dlpatch_rope_rule)
    return original(self, *args, **kwargs)


@pack.wrap(
    "vllm.config.model:ModelConfig._apply_dict_overrides",
    reason="An override of `rope_parameters` that only adds a scaling loses the checkpoint's `rope_theta`. "
    "The start then fails, or the model runs with a default base.",
    remove_when="vLLM merges this override, as it does in a nested config.",
)
def keep_rope_theta(original: Callable[..., None], cls: Any, config: Any, overrides: dict[str, Any]) -> None:
    own = getattr(config, "rope_parameters", None) or {}
    if "rope_parameters" in overrides:
        kept = {name: own[name] for name in ("rope_theta", "partial_rotary_factor") if name in own}
        overrides = overrides | {"rope_parameters": kept | overrides["rope_parameters"]}
    original(cls, config, overrides)
