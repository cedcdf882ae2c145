"""Turns SGLang's description of a step into the kernels' `Batch`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

__all__ = ["build_batch", "residuals_among"]


def residuals_among(arguments: list[object]) -> list[Tensor]:
    """Returns the residual that the batch among a layer's arguments carries, for `dlpatch verify`."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    streams = [batch.residual_stream for batch in arguments if isinstance(batch, ForwardBatch)]
    return [stream.residual for stream in streams if stream]


def build_batch(forward_batch: ForwardBatch, req_to_token: Tensor, page_size: int) -> Batch:
    """Returns the batch of a `ForwardBatch`. `req_to_token` has the cache slot of each request's tokens."""
    kv_lens = forward_batch.seq_lens_cpu.tolist()
    is_decode = forward_batch.forward_mode.is_decode()
    # A page's slots are consecutive, so its first slot gives its number.
    first_slots = req_to_token[:, : max(kv_lens) : page_size]
    return Batch(
        query_lens=[1] * len(kv_lens) if is_decode else forward_batch.extend_seq_lens_cpu,
        kv_lens=kv_lens,
        block_table=(first_slots[forward_batch.req_pool_indices] // page_size).int(),
        slots=forward_batch.out_cache_loc.int(),
    )
