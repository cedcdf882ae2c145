"""Refuses control calls in the front end, before they pause the scheduler or reach a worker."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import pack
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

_OFFLINE = "vllm.v1.engine.llm_engine:LLMEngine"
_SERVED = "vllm.v1.engine.async_llm:AsyncLLM"
_WHY_SLEEP = "vLLM aborts every request and pauses the scheduler before it asks the worker, which refuses."
_WHY_RELEASE = "vLLM takes the cache for released even if the worker refuses, and then cannot wake up."
_WHY_WEIGHTS = "The worker lacks these calls, which a client would learn only from an internal error."
_CAN_SLEEP = "dlpatch's worker can release its memory."
_CAN_UPDATE = "dlpatch's worker can update its weights."
_RELEASES_CACHE = ">=0.31"

# The worker's methods that change or compare its weights.
_WEIGHT_METHODS = (
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "reload_weights",
    "reset_weights",
)
_OTHER_RANKS = "Start the server again with another number of ranks."
_RESTART = "Start the engine again with the new checkpoint."
_LEVEL_0 = "Sleep at level 0, which only pauses the scheduler."


def _require_served(key: str, remedy: str) -> None:
    """Raises the error that vLLM's server answers with status 400, if the table refuses the feature."""
    from vllm.exceptions import VLLMValidationError

    if message := SUPPORT.refusal(key, remedy):
        raise VLLMValidationError(message)


@pack.wrap(f"{_OFFLINE}.sleep", reason=_WHY_SLEEP, remove_when=_CAN_SLEEP)
def refuse_sleep(
    original: Callable[..., Any], self: LLMEngine, level: int = 1, *args: Any, **kwargs: Any
) -> Any:
    if level >= 1:
        SUPPORT.require("sleep_mode", _LEVEL_0)
    return original(self, level, *args, **kwargs)


@pack.wrap(f"{_SERVED}.sleep", reason=_WHY_SLEEP, remove_when=_CAN_SLEEP)
async def refuse_served_sleep(
    original: Callable[..., Awaitable[Any]], self: AsyncLLM, level: int = 1, *args: Any, **kwargs: Any
) -> Any:
    if level >= 1:
        _require_served("sleep_mode", _LEVEL_0)
    return await original(self, level, *args, **kwargs)


@pack.wrap(
    f"{_OFFLINE}.release_kv_cache_memory",
    versions=_RELEASES_CACHE,
    reason=_WHY_RELEASE,
    remove_when=_CAN_SLEEP,
)
def refuse_cache_release(original: Callable[..., Any], self: LLMEngine, *args: Any, **kwargs: Any) -> Any:
    SUPPORT.require("sleep_mode", _LEVEL_0)
    return original(self, *args, **kwargs)


@pack.wrap(
    f"{_SERVED}.release_kv_cache_memory",
    versions=_RELEASES_CACHE,
    reason=_WHY_RELEASE,
    remove_when=_CAN_SLEEP,
)
async def refuse_served_cache_release(
    original: Callable[..., Awaitable[Any]], self: AsyncLLM, *args: Any, **kwargs: Any
) -> Any:
    _require_served("sleep_mode", _LEVEL_0)
    return await original(self, *args, **kwargs)


@pack.wrap(f"{_OFFLINE}.collective_rpc", reason=_WHY_WEIGHTS, remove_when=_CAN_UPDATE)
def refuse_weight_updates(
    original: Callable[..., Any], self: LLMEngine, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if method in _WEIGHT_METHODS:
        SUPPORT.require("weight_transfer", _RESTART)
    return original(self, method, *args, **kwargs)


@pack.wrap(f"{_SERVED}.collective_rpc", reason=_WHY_WEIGHTS, remove_when=_CAN_UPDATE)
async def refuse_served_weight_updates(
    original: Callable[..., Awaitable[Any]], self: AsyncLLM, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if method in _WEIGHT_METHODS:
        _require_served("weight_transfer", _RESTART)
    return await original(self, method, *args, **kwargs)


@pack.wrap(
    f"{_SERVED}.scale_elastic_ep",
    reason="Every server has this route. It replaces the metrics, and in some releases turns all requests "
    "away, before it finds that the engine cannot scale.",
    remove_when="vLLM first checks that elastic expert parallelism is on.",
)
async def refuse_scaling(
    original: Callable[..., Awaitable[Any]], self: AsyncLLM, *args: Any, **kwargs: Any
) -> Any:
    if message := SUPPORT.refusal("elastic_experts", _OTHER_RANKS):
        # The route answers this class alone with status 400.
        raise ValueError(message)
    return await original(self, *args, **kwargs)


@pack.wrap(
    "vllm.entrypoints.serve.utils.api_utils:validate_json_request",
    versions="<0.29",
    reason="The route for scaling answers every error of the engine with a bare 500.",
    remove_when="Releases before 0.29 leave the support window.",
)
async def refuse_scaling_in_the_route(original: Callable[..., Awaitable[None]], raw_request: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    is_scaling = raw_request.url.path.endswith("/scale_elastic_ep")
    if is_scaling and (message := SUPPORT.refusal("elastic_experts", _OTHER_RANKS)):
        raise VLLMValidationError(message)
    await original(raw_request)


@pack.wrap(
    f"{_SERVED}.compute_weight_checksums", versions=">=0.33", reason=_WHY_WEIGHTS, remove_when=_CAN_UPDATE
)
async def refuse_weight_checksums(original: Callable[..., Awaitable[Any]], self: AsyncLLM) -> Any:
    _require_served("weight_transfer", "Compare the checkpoint's files instead.")
    return await original(self)
