"""What a bound layer may ask about the step that is running."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.forward_context import get_forward_context

from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["batch_of", "longest_chain"]


def batch_of(layer: object) -> Batch:
    """Returns the batch that addresses this layer's `kv_cache`."""
    batch: Batch = get_forward_context().attn_metadata
    return batch.group(vars(layer).get("dlpatch_group", 0))


def longest_chain(config: VllmConfig) -> int:
    """Returns `RecurrentSpec.chain` for the layers of this model."""
    return int(1 + config.num_speculative_tokens)
