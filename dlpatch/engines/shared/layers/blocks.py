"""The attention of diffusion decoding."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.engines.shared.layers.attention import CachedAttention
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

__all__ = ["BlockAttention"]


class BlockAttention(CachedAttention):
    """Each new token of a sequence sees the cached ones and all new ones, also those after it.

    So each token attends as a decode step at the end of its sequence does, on the ordinary kernel.
    """

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if batch.is_decode:
            return super().attend(query, key, value, key_cache, value_cache, batch)
        if BlockAttention not in batch.memo:
            batch.memo[BlockAttention] = _as_decodes(batch)
        decodes, last = batch.memo[BlockAttention]
        return super().attend(query, key[last], value[last], key_cache, value_cache, decodes)


def _as_decodes(batch: Batch) -> tuple[Batch, Tensor]:
    """Returns a batch with a row for each token, and for each token the index of its sequence's last."""
    rows = [row for row, count in enumerate(batch.query_lens) for _ in range(count)]
    ends = [batch.query_starts[row] + batch.query_lens[row] - 1 for row in rows]
    owners, last = upload([rows, ends], batch.slots.device, torch.int64)
    decodes = batch.replace(
        query_lens=[1] * len(rows),
        kv_lens=[batch.kv_lens[row] for row in rows],
        block_table=batch.block_table[owners],
        slots=batch.slots[last],
    )
    return decodes, last
