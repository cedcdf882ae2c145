"""Decides how much memory the KV cache gets, by the rule that all engines share."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

import torch

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CacheRow, token_bytes
from dlpatch.engines.shared.resources.cache_size import Demand, Memory, Wishes, activation_width, plan_cache
from dlpatch.engines.vllm import compat, launch, options
from dlpatch.engines.vllm.runner.caches import layers_with_cache
from dlpatch.engines.vllm.runner.graphs import max_graph_rows

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["cache_bytes"]


def cache_bytes(config: VllmConfig, model: torch.nn.Module, context: Context) -> int:
    """Returns the size of this rank's cache. The patch `fit_context` then lowers the context to it."""
    if not layers_with_cache(config):
        return 0
    cache, device, demand = config.cache_config, context.device, _demand(config, context)
    if compat.has_cache_groups():
        demand = _in_groups(demand, config)
    device.empty_cache()
    free, total = device.memory()
    option, blocks = "kv_cache_memory_bytes", None
    if cache.num_gpu_blocks_override is not None:
        option, blocks = "num_gpu_blocks_override", cache.num_gpu_blocks_override
    elif cache.kv_cache_memory_bytes:
        blocks = cache.kv_cache_memory_bytes // demand.block_bytes
    elif cache.gpu_memory_utilization is not None and launch.notes(config).get("chose_memory_share", True):
        # On a host, other programs' memory does not count against the share.
        used = sum(parameter.nbytes for parameter in model.parameters()) if device.is_host else total - free
        option = "gpu_memory_utilization"
        blocks = demand.blocks_within(total * cache.gpu_memory_utilization - used)
    memory = Memory(free=free, is_host=device.is_host, default_cache=device.default_cache_bytes())
    wishes = Wishes(
        context_option="max_model_len",
        insists_on_context=options.chose_context(config),
        size_option=option,
        blocks=blocks,
    )
    blocks = plan_cache(memory, demand, wishes).blocks
    if compat.has_cache_groups():
        return blocks * demand.block_bytes
    # These releases divide it into blocks of the model's dtype, so an int8 cache is counted in that too.
    return (
        blocks
        * demand.block_size
        * token_bytes(row._replace(dtype=config.model_config.dtype) for row in _rows(config))
    )


def _rows(config: VllmConfig) -> list[CacheRow]:
    layers = layers_with_cache(config).values()
    return [row for layer in layers for row in vars(layer).get("dlpatch_cache_rows", ())]


def _gathered_bytes(config: VllmConfig) -> int:
    """A prefill holds the shards of one layer twice: as gathered and in order. Its own add a little."""
    layers = layers_with_cache(config).values()
    rows = (
        vars(layer).get("dlpatch_cache_rows", ()) for layer in layers if "dlpatch_is_whole" not in vars(layer)
    )
    return 3 * max(map(token_bytes, rows), default=0)


def _in_groups(demand: Demand, config: VllmConfig) -> Demand:
    """Counts the blocks of all groups as if they were of one. Those that do not grow count as reserved."""
    from dlpatch.engines.vllm.groups.specs import Builder, bytes_of_a_block, keeps_all_tokens, layer_configs

    groups = Builder().get_kv_cache_groups(config, layer_configs(config))
    if len(groups) == 1 and _rows(config):
        return demand
    shards = config.parallel_config.decode_context_parallel_size
    blocks_per_token = sum(
        Fraction(1, group.block_size * shards) for group in groups if keeps_all_tokens(group)
    )
    tokens = max(1, int(1 / blocks_per_token)) if blocks_per_token else demand.context
    needed = options.RESERVED_BLOCKS + sum(group.max_allocated_blocks_per_request(config) for group in groups)
    reserved = needed - -(-demand.context // tokens)
    return replace(
        demand, block_size=tokens, block_bytes=bytes_of_a_block(groups), reserved_blocks=reserved, window=None
    )


def _demand(config: VllmConfig, context: Context) -> Demand:
    model, scheduler = config.model_config, config.scheduler_config
    block_size, shards = config.cache_config.block_size, config.parallel_config.decode_context_parallel_size
    layers = layers_with_cache(config).values()
    windows = {getattr(layer, "sliding_window", None) for layer in layers}
    # Where layers of several kinds share one block table, none of them frees a block.
    window = windows.pop() if len(windows) == 1 else None
    has_drafter = config.speculative_config is not None and "ngram" not in config.speculative_config.method
    return Demand(
        context=model.max_model_len,
        block_size=block_size * shards,
        block_bytes=block_size * token_bytes(_rows(config)),
        # vLLM wants a spare block for a window, even for one that is longer than the context.
        reserved_blocks=options.RESERVED_BLOCKS + bool(window),
        step_tokens=scheduler.max_num_batched_tokens,
        step_sequences=scheduler.max_num_seqs * (1 + config.num_speculative_tokens),
        activation_width=activation_width(model.hf_text_config, config.parallel_config.tensor_parallel_size),
        vocabulary=model.get_vocab_size(),
        window=window,
        table_bytes=_gathered_bytes(config) if shards > 1 else 0,
        graph_sizes=context.graph_sizes(max_graph_rows(config)) * (2 if has_drafter else 1),
        # A pipeline stage takes and gives a residual beside the hidden state.
        graph_width=4 * model.get_hidden_size(),
    )
