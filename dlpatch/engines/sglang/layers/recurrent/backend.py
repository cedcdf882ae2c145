"""The attention backend of a model with recurrent layers: their slots, and snapshots for the prefix cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend, Mamba2AttnBackend
from sglang.srt.model_executor.forward_batch_info import mamba_track_aligned_len
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import mamba_cache_chunk_size
from torch import Tensor

from dlpatch.engines.sglang.layers.attention import KernelAttentionBackend
from dlpatch.engines.sglang.layers.caches import State, caches_of
from dlpatch.engines.sglang.runner.batch import split_at_snapshots
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["RecurrentBackend", "state_batch", "with_own_shapes"]

# The key under which a prefill's `Batch.memo` has its rows, split where a snapshot is due.
_SPLIT = "split_at_snapshots"


def state_batch() -> Batch:
    """Returns the rows of the current step, as the recurrent ops take them."""
    batch: Batch = get_attn_backend().batch
    split: Batch = batch.memo.get(_SPLIT, batch)
    return split


def with_own_shapes(params: Mamba2CacheParams, states: Sequence[State], dtype: torch.dtype) -> Any:
    """Describes the states to SGLang's pool. It holds any number in the model's dtype, and one in another."""
    rows = states[0].rows if states else ()
    if len(states) != len(params.layers) or any(state.rows != rows for state in states):
        SUPPORT.refuse_op("recurrent layers of a kind that it does not know, or of several kinds")
    wide = [row for row in rows if row.dtype != dtype]
    shape = replace(
        params.shape,
        conv=[row.shape for row in rows if row.dtype == dtype],
        temporal=wide[0].shape if wide else (0, 0, 0),
    )
    return replace(params, shape=shape, dtype=replace(params.dtype, conv=dtype, temporal=torch.float32))


@Mamba2AttnBackend.register
class _Mixers:
    """Mamba's models call their mixers through this part of the backend."""

    def forward(
        self,
        mixer: Any,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_id: int,
        forward_batch: ForwardBatch,
        mup_vector: Tensor | None = None,
        use_triton_causal_conv: bool = False,
    ) -> Tensor:
        result: Tensor = mixer(hidden_states, mup_vector)
        return result if output is None else output.copy_(result)


# Models check for these classes, whose own code serves only SGLang's kernels.
@HybridLinearAttnBackend.register
class RecurrentBackend(KernelAttentionBackend):
    """The states lie in SGLang's pool, so that its own code copies and frees them."""

    def __init__(self, runner: ModelRunner, context: Context) -> None:
        super().__init__(runner, context)
        self.linear_attn_backend = _Mixers()
        self._slots: HybridReqToTokenPool = runner.req_to_token_pool
        pool = self._slots.mamba_pool.mamba_cache
        for index, state in enumerate(caches_of(runner.model_config).states):
            narrow = iter(pool.conv)
            stores = [next(narrow) if row.dtype == runner.dtype else pool.temporal for row in state.rows]
            state.tensors = [store[index] for store in stores]
        #: By row of the next step: after how many of its tokens the prefix cache wants its state.
        self._snapshots: dict[int, int] = {}
        self._copies: tuple[Tensor, Tensor] | None = None

    def note_requests(self, batch: ScheduleBatch) -> None:
        super().note_requests(batch)
        if batch.mamba_track_mask is None:
            self._snapshots = {}
        elif batch.forward_mode.is_decode():
            self._snapshots = {row: 1 for row, is_due in enumerate(batch.mamba_track_mask_cpu) if is_due}
        else:
            rows = zip(
                batch.mamba_prefill_track_mask_cpu,
                batch.mamba_track_seqlens_cpu,
                batch.prefix_lens,
                strict=True,
            )
            self._snapshots = {
                row: mamba_track_aligned_len(length, cached, mamba_cache_chunk_size())
                for row, (is_due, length, cached) in enumerate(rows)
                if is_due
            }

    def batch_of(self, forward_batch: ForwardBatch) -> Batch:
        batch = super().batch_of(forward_batch)
        own = batch.state_reads = batch.state_writes = self._slots.get_mamba_indices(
            forward_batch.req_pool_indices
        )
        inner = {row: count for row, count in self._snapshots.items() if count < batch.query_lens[row]}
        if inner:
            batch.memo[_SPLIT] = split_at_snapshots(batch, inner, forward_batch.mamba_track_indices)
        if at_end := [row for row in self._snapshots if row not in inner]:
            rows = upload(at_end, own.device, torch.int64)
            self._copies = own[rows].long(), forward_batch.mamba_track_indices[rows]
        return batch

    def finish_step(self) -> None:
        """Takes the snapshots that are due at the end of a row."""
        if self._copies:
            self._slots.mamba_pool.copy_from(*self._copies)
        self._snapshots, self._copies = {}, None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        # A model without attention calls the backend itself with its mixer.
        if isinstance(args[0], Tensor):
            return super().forward(*args, **kwargs)
        return self.linear_attn_backend.forward(*args, **kwargs)

    def conv_state_metadata(self, layer_id: int, forward_batch: ForwardBatch) -> Any:
        """Zaya only hands these to the two functions that `patches/layers/recurrent.py` replaces."""
        unused = dict.fromkeys(["cache_indices", "slot_ids_cpu", "has_prefix_cpu"])
        return SimpleNamespace(layer_cache=SimpleNamespace(conv=[None, None]), **unused)
