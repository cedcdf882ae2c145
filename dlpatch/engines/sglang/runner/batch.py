"""Turns SGLang's description of a step into the kernels' `Batch`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dlpatch.kernels.batch import Batch

__all__ = ["build_batch"]


def build_batch(forward_batch: Any, req_to_token: Tensor, page_size: int) -> Batch:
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
