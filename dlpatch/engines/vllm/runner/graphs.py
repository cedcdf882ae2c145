"""Sizes the decode graphs by vLLM's configuration."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm.runner.batch import SPARE_BLOCK
from dlpatch.kernels.decode_graphs import DecodeGraphs

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["decode_graphs", "max_graph_rows"]


def max_graph_rows(config: VllmConfig) -> int:
    """Returns the most rows of a decode step that a graph should run."""
    # A pooling model never decodes, and its output would be a view of what the next replay overwrites.
    if config.model_config.enforce_eager or config.model_config.runner_type == "pooling":
        return 0
    scheduler = config.scheduler_config
    # Each draft is a row of its own.
    rows = scheduler.max_num_seqs * (1 + config.num_speculative_tokens)
    return int(min(rows, scheduler.max_num_batched_tokens))


def decode_graphs(
    forward: Callable[..., Tensor], config: VllmConfig, context: Context, block_size: int
) -> DecodeGraphs:
    """Puts `forward` behind graphs, for every decode step that vLLM's scheduler can make."""
    return context.decode_graphs(
        forward,
        max_batch=max_graph_rows(config),
        max_blocks=-(-config.model_config.max_model_len // block_size),
        block_size=block_size,
        spare_block=SPARE_BLOCK,
        shards=config.parallel_config.decode_context_parallel_size,
    )
