"""Binds a model whose caches are shared out among the ranks, or refuses it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import QKVParallelLinear

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.binder import Binding, bind_model
from dlpatch.engines.shared.shards.ops import Group, ShardedContext
from dlpatch.engines.vllm.context_parallel.settings import refuse
from dlpatch.engines.vllm.layers.binding import BINDINGS
from dlpatch.engines.vllm.layers.sparse import indexer
from dlpatch.env import logger
from dlpatch.kernels.ops.shards.layout import ShardSpec

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["bind_sharded"]


def bind_sharded(model: torch.nn.Module, context: Context, config: VllmConfig, is_drafter: bool) -> None:
    peers, dtype = get_dcp_group(), config.model_config.dtype
    ranks, run = peers.world_size, config.parallel_config.cp_kv_cache_interleave_size
    shard = ShardSpec(dtype=dtype, ranks=ranks, rank=peers.rank_in_group, interleave=run)
    unlike = _layer_with_other_keys(model, ranks)
    if unlike and not is_drafter:
        refuse(
            f"with {unlike}, for which groups of {ranks} ranks are not known to compute the same keys,",
            "`decode_context_parallel_size` must divide the number of ranks that share a key head, in a "
            "model that vLLM itself defines.",
        )
    is_whole = is_drafter and bool(unlike or _wants_whole_cache(config.speculative_config))
    if is_whole:
        logger.info("Every rank keeps the drafter's cache for all tokens.")
    group = Group(shard, peers, config.model_config.max_model_len, refuse)
    whole = ShardedContext(context, group, is_whole=True)
    bindings = [_built_by(whole, row) if row in indexer.BINDINGS else row for row in BINDINGS]
    bind_model(model, bindings, ShardedContext(context, group, is_whole), dtype)
    for name, layer in model.named_modules():
        _check(name, layer)
        if "dlpatch_cache_rows" in vars(layer) and (is_whole or "dlpatch_is_index" in vars(layer)):
            rows = tuple(row._replace(heads=row.heads * ranks) for row in vars(layer)["dlpatch_cache_rows"])
            vars(layer).update(dlpatch_cache_rows=rows, dlpatch_is_whole=True)


def _built_by(context: Context, row: Binding) -> Binding:
    return replace(row, bind=lambda layer: row.bind(replace(layer, context=context)))


def _wants_whole_cache(speculation: Any) -> bool:
    return bool(speculation.draft_decode_context_parallel_size == 1)


def _layer_with_other_keys(model: torch.nn.Module, ranks: int) -> str | None:
    """Returns the name of a layer whose keys may differ within a group. A latent never does."""
    for name, module in model.named_modules():
        children = list(module.children())
        if any(isinstance(child, Attention) and child.attn_type == "decoder" for child in children):
            copies = [it.num_kv_head_replicas for it in children if isinstance(it, QKVParallelLinear)]
            if not copies or any(count % ranks for count in copies):
                return str(name)
    return None


def _check(name: str, layer: Any) -> None:
    """Refuses what `ShardedContext` cannot see in the ops, and layers that build their ops without it."""
    is_attention: bool = isinstance(layer, Attention | MLAAttention)
    if is_attention and layer.impl.reads_cache_of:
        refuse(f"with {name}, which reads another layer's cache,")
    if vars(layer).get("dlpatch_window"):
        refuse("with a sliding window")
    if "dlpatch_cache_rows" in vars(layer) and not (is_attention or "dlpatch_is_index" in vars(layer)):
        refuse(f"with the cache of {type(layer).__name__} in {name}")
