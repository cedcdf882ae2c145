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

__all__ = ["decode_graphs"]


def decode_graphs(forward: Callable[..., Tensor], config: VllmConfig, context: Context) -> DecodeGraphs:
    """Puts `forward` behind graphs, for every decode step that vLLM's scheduler can make."""
    block_size = config.cache_config.block_size
    # Each draft is a row of its own.
    max_rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    # A pooling model never decodes, and its output would be a view of what the next replay overwrites.
    is_eager = config.model_config.enforce_eager or config.model_config.runner_type == "pooling"
    return context.decode_graphs(
        forward,
        max_batch=0 if is_eager else max_rows,
        max_blocks=-(-config.model_config.max_model_len // block_size),
        block_size=block_size,
        spare_block=SPARE_BLOCK,
    )
