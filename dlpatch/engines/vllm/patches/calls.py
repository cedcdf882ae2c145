"""Refuses control calls in the front end, before they pause the scheduler or reach a worker."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean import limits
from dlpatch.engines.vllm.pack import pack
from dlpatch.engines.vllm.support import OTHER_UPDATES, SUPPORT
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

_OFFLINE = "vllm.v1.engine.llm_engine:LLMEngine"
_SERVED = "vllm.v1.engine.async_llm:AsyncLLM"
_WHY_SLEEP = "vLLM aborts every request and pauses the scheduler, even if the engine cannot sleep."
_WHY_RELEASE = "vLLM takes the cache for released even if the worker refuses, and then cannot wake up."
_WHY_WEIGHTS = "The worker cannot serve these calls, which a client would learn only from an internal error."
_CAN_SLEEP = "vLLM first checks that sleep mode is on."
_CAN_UPDATE = "vLLM first checks that it has an engine for weight transfer."
_RELEASES_CACHE = ">=0.31"

# The worker's methods that need an engine for weight transfer.
_TRANSFER_METHODS = (
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
)
_OTHER_RANKS = "Start the server again with another number of ranks."


def _served_error(message: str) -> Exception:
    """Returns the error that vLLM's server answers with status 400."""
    from vllm.exceptions import VLLMValidationError

    error: Exception = VLLMValidationError(message)
    return error


def _refusal_of_sleep(engine: LLMEngine | AsyncLLM) -> str | None:
    if not compat.has_own_runner():
        return limits.refusal("sleep_mode")
    if not engine.vllm_config.model_config.enable_sleep_mode:
        return "Sleep mode is off. Start the engine with `enable_sleep_mode`, or sleep at level 0."
    return None


def _refusal_of(engine: LLMEngine | AsyncLLM, method: Any) -> str | None:
    if method in _TRANSFER_METHODS and not engine.vllm_config.weight_transfer_config:
        return f"Weight transfer is off, since the engine has no `weight_transfer_config`. {OTHER_UPDATES}"
    if method in ("reload_weights", "reset_weights") and not compat.has_own_runner():
        return limits.refusal("weight_updates")
    return None


@pack.wrap(f"{_OFFLINE}.sleep", reason=_WHY_SLEEP, remove_when=_CAN_SLEEP)
def refuse_sleep(
    original: Callable[..., Any], self: LLMEngine, level: int = 1, *args: Any, **kwargs: Any
) -> Any:
    if level >= 1 and (message := _refusal_of_sleep(self)):
        raise UnsupportedError(message)
    return original(self, level, *args, **kwargs)


@pack.wrap(f"{_SERVED}.sleep", reason=_WHY_SLEEP, remove_when=_CAN_SLEEP)
async def refuse_served_sleep(
    original: Callable[..., Awaitable[Any]], self: AsyncLLM, level: int = 1, *args: Any, **kwargs: Any
) -> Any:
    if level >= 1 and (message := _refusal_of_sleep(self)):
        raise _served_error(message)
    return await original(self, level, *args, **kwargs)


@pack.wrap(
    f"{_OFFLINE}.release_kv_cache_memory",
    versions=_RELEASES_CACHE,
    reason=_WHY_RELEASE,
    remove_when=_CAN_SLEEP,
)
def refuse_cache_release(original: Callable[..., Any], self: LLMEngine, *args: Any, **kwargs: Any) -> Any:
    if message := _refusal_of_sleep(self):
        raise UnsupportedError(message)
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
    if message := _refusal_of_sleep(self):
        raise _served_error(message)
    return await original(self, *args, **kwargs)


@pack.wrap(f"{_OFFLINE}.collective_rpc", reason=_WHY_WEIGHTS, remove_when=_CAN_UPDATE)
def refuse_weight_updates(
    original: Callable[..., Any], self: LLMEngine, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if message := _refusal_of(self, method):
        raise UnsupportedError(message)
    return original(self, method, *args, **kwargs)


@pack.wrap(f"{_SERVED}.collective_rpc", reason=_WHY_WEIGHTS, remove_when=_CAN_UPDATE)
async def refuse_served_weight_updates(
    original: Callable[..., Awaitable[Any]], self: AsyncLLM, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if message := _refusal_of(self, method):
        raise _served_error(message)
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


@pack.replace(
    f"{_SERVED}.compute_weight_checksums",
    independent="It is refused whatever it does.",
    versions=">=0.33,<0.34",
    reason=_WHY_WEIGHTS,
    remove_when="Releases before 0.34 leave the support window.",
)
async def refuse_weight_checksums(self: AsyncLLM) -> Any:
    raise _served_error(limits.refusal("weight_updates"))
