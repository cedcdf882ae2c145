"""Sizes the cache by the rule that all engines share, and lowers the context to what it holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.resources.cache_size import (
    Demand,
    Memory,
    Wishes,
    activation_width,
    plan_cache,
    report_lowered_context,
)
from dlpatch.engines.shared.resources.defaults import as_default, is_default

if TYPE_CHECKING:
    from argparse import Action

    from lmdeploy.messages import PytorchEngineConfig
    from lmdeploy.pytorch.config import ModelConfig
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase
    from lmdeploy.serve.core.async_engine import AsyncEngine

_SHARE = "cache_max_entry_count"
# TurboMind's config and the command line have another name for the block size.
_MARKED = (_SHARE, "block_size", "cache_block_seq_len")
_FLAGS = "lmdeploy.cli.utils:ArgumentHelper"
_LOOKS_CHOSEN = "The default share of the memory and the default block size look like the user's choice."
_NONE_BY_DEFAULT = "These options are None by default."
_FITS_CONTEXT = "lmdeploy sizes its cache for the context, and tells the server what it holds."
_SERVER_LIMIT = "The server would accept prompts that the cache does not hold."


@pack.wrap(
    "lmdeploy.messages:PytorchEngineConfig.__init__", reason=_LOOKS_CHOSEN, remove_when=_NONE_BY_DEFAULT
)
@pack.wrap(
    "lmdeploy.messages:TurbomindEngineConfig.__init__", reason=_LOOKS_CHOSEN, remove_when=_NONE_BY_DEFAULT
)
def mark_default_fields(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for field in dataclasses.fields(self)[len(args) :]:
        if field.name in _MARKED and field.name not in kwargs:
            setattr(self, field.name, as_default(getattr(self, field.name)))


@pack.wrap(f"{_FLAGS}.{_SHARE}", reason=_LOOKS_CHOSEN, remove_when=_NONE_BY_DEFAULT)
@pack.wrap(f"{_FLAGS}.cache_block_seq_len", reason=_LOOKS_CHOSEN, remove_when=_NONE_BY_DEFAULT)
def mark_default_flags(original: Callable[[Any], Action], parser: Any) -> Action:
    option = original(parser)
    option.default = as_default(option.default)
    return option


@pack.wrap(
    "lmdeploy.utils:_get_and_verify_max_len",
    reason="The server writes the model's context into `session_len`, as if the user had chosen it.",
    remove_when=_FITS_CONTEXT,
)
def mark_default_context(original: Callable[..., int], *args: Any, **kwargs: Any) -> float:
    return as_default(original(*args, **kwargs))


@pack.wrap(
    "lmdeploy.pytorch.engine.config_builder:ConfigBuilder.build_cache_config",
    reason="The executor sizes the cache, and is not told the context.",
    remove_when=_FITS_CONTEXT,
)
def pass_context_to_executor(original: Callable[[Any], Any], engine_config: PytorchEngineConfig) -> Any:
    cache_config = original(engine_config)
    cache_config.dlpatch_engine_config = engine_config
    return cache_config


@pack.wrap(
    "lmdeploy.pytorch.config:ModelConfig.from_pretrained",
    reason="lmdeploy gives every layer a cache in the model's dtype, though a checkpoint may make some int8.",
    remove_when="A backend can choose each layer's cache.",
)
def int8_cache(
    original: Callable[..., ModelConfig],
    cls: type,
    pretrained_model_name_or_path: str,
    *args: Any,
    **kwargs: Any,
) -> ModelConfig:
    from dlpatch.engines.lmdeploy.layers.int8_cache import narrow_pool

    config = original(cls, pretrained_model_name_or_path, *args, **kwargs)
    # A drafter in the model's checkpoint has no scales of its own.
    if not kwargs.get("is_draft_model"):
        narrow_pool(config, pretrained_model_name_or_path)
    return config


@pack.wrap(
    "lmdeploy.pytorch.engine.executor.base:ExecutorBase._get_runtime_size",
    reason="lmdeploy sets aside logits for every token of a prefill, gives the cache most of the rest even "
    "on a host, and cuts the context without a word.",
    remove_when="A backend can size the cache.",
)
def size_cache(
    original: Callable[..., tuple[int, int]], self: ExecutorBase, *args: Any, **kwargs: Any
) -> Any:
    free, block_bytes = compat.free_and_block_bytes(*args[:2])
    if not block_bytes:
        return original(self, *args, **kwargs)
    cache, device = self.cache_config, active.context().device
    # Attention reads a rounded cache through a copy of one layer.
    block_bytes += vars(cache).get("dlpatch_copy_bytes", 0) * cache.block_size
    config, demand = cache.dlpatch_engine_config, _demand(self, block_bytes)
    option, blocks = _SHARE, None
    if cache.num_gpu_blocks:
        option, blocks = "num_gpu_blocks", cache.num_gpu_blocks
    elif not is_default(cache.cache_max_entry_count):
        blocks = demand.blocks_within(free, cache.cache_max_entry_count)
    default = device.default_cache_bytes()
    if default and device.is_host:
        # This process is none of the ranks, so it sees the whole host.
        default //= self.world_size
    wishes = Wishes(
        context_option="session_len",
        # Beside a size, lmdeploy takes the context as an upper bound.
        insists_on_context=not is_default(config.session_len) and blocks is None,
        size_option=option,
        blocks=blocks,
    )
    plan = plan_cache(Memory(free=free, is_host=device.is_host, default_cache=default), demand, wishes)
    report_lowered_context(demand.context, plan.context, option)
    # lmdeploy keeps a number of blocks that is set.
    cache.num_gpu_blocks, config.session_len = plan.blocks, plan.context
    cache.dlpatch_context = plan.context
    if self.specdecode_config:
        vars(self.specdecode_config.cache_config)["dlpatch_context"] = plan.context
    return demand.working_bytes(plan.blocks), cache.max_prefill_token_num


def _demand(executor: ExecutorBase, block_bytes: int) -> Demand:
    from lmdeploy.utils import _get_and_verify_max_len

    cache, model = executor.cache_config, executor.model_config
    context = cache.dlpatch_engine_config.session_len or _get_and_verify_max_len(model.hf_config, None)
    is_eager = cache.dlpatch_engine_config.eager_mode
    # Each draft is a row of a decode step, with logits of its own.
    drafting = executor.specdecode_config
    rows = cache.max_batches * (1 + drafting.num_speculative_tokens if drafting else 1)
    return Demand(
        context=int(context),
        block_size=cache.block_size,
        block_bytes=block_bytes,
        # The scheduler allocates ahead of a sequence.
        reserved_blocks=cache.num_reserved_gpu_blocks + 1,
        step_tokens=cache.max_prefill_token_num,
        step_sequences=rows,
        activation_width=activation_width(model.llm_config or model.hf_config, executor.world_size),
        vocabulary=model.vocab_size,
        window=cache.window_size if (cache.window_size or 0) > 0 else None,
        graph_sizes=active.context().graph_sizes(0 if is_eager else rows),
        graph_width=model.hidden_size,
    )


@pack.wrap(
    "lmdeploy.serve.core.async_engine:AsyncEngine._build_pytorch",
    versions=">=0.12",
    reason=_SERVER_LIMIT,
    remove_when=_FITS_CONTEXT,
)
@pack.wrap(
    "lmdeploy.serve.async_engine:AsyncEngine._build_pytorch",
    versions="<0.12",
    reason=_SERVER_LIMIT,
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def adopt_context(original: Callable[..., Any], self: AsyncEngine, *args: Any, **kwargs: Any) -> Any:
    engine = original(self, *args, **kwargs)
    self.session_len = int(engine.engine_config.session_len)
    return engine
