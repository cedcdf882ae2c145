"""The attention backend of a model with recurrent layers: their slots, and snapshots for the prefix cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend, Mamba2AttnBackend
from sglang.srt.model_executor.forward_batch_info import mamba_track_aligned_len
from sglang.srt.runtime_context import mamba_cache_chunk_size
from torch import Tensor

from dlpatch.engines.sglang.layers.attention import KernelAttentionBackend, current_batch
from dlpatch.engines.sglang.layers.caches import State, caches_of
from dlpatch.engines.sglang.runner.batch import split_at_snapshots
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.recurrent import allocate_states
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["RecurrentBackend", "state_batch", "without_states"]

# The key under which a prefill's `Batch.memo` has its rows, split where a snapshot is due.
_SPLIT = "split_at_snapshots"


def state_batch() -> Batch:
    """Returns the rows of the current step, as the recurrent ops take them."""
    batch = current_batch()
    split: Batch = batch.memo.get(_SPLIT, batch)
    return split


def without_states(params: Mamba2CacheParams, states: Sequence[State]) -> Any:
    """Describes the states to SGLang's pool as taking no memory, so that it only numbers their slots."""
    if len(states) < len(params.layers):
        SUPPORT.refuse_op("recurrent layers of a kind that it does not know")
    empty = replace(params.shape, conv=[(0, 0)], temporal=(0, 0, 0), disable_conv_window_dedup=True)
    return replace(params, shape=empty)


class _States:
    """The states of all layers. SGLang's pool calls this wherever it would change a slot of its own."""

    def __init__(self, states: Sequence[State], slots: int, context: Context) -> None:
        # Equal states lie in one tensor, so that a snapshot takes few copies.
        counts = Counter(row for state in states for row in state.rows)
        self._stores = [
            allocate_states([row], count * slots, context)[0].unflatten(0, (count, slots))
            for row, count in counts.items()
        ]
        unused = dict(zip(counts, map(iter, self._stores), strict=True))
        for state in states:
            state.tensors = [next(unused[row]) for row in state.rows]

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        # One at a time, because a slot of all layers can take a hundred megabytes.
        for source, target in zip(sources.long().split(1), targets.long().split(1), strict=True):
            for store in self._stores:
                store.index_copy_(1, target, store.index_select(1, source))

    def reset_slots(self, slots: Tensor) -> None:
        """The ops start a new sequence from zeros, whatever its slot holds."""


@Mamba2AttnBackend.register
class _Mixers:
    """Mamba's models call their mixers through this part of the backend."""

    #: SGLang looks here for its own room for the states of drafts.
    state_pool = None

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
    """SGLang hands out the slots, and says when a state is due for a snapshot or starts from one."""

    #: How many slots follow those of SGLang's pool.
    spare_slots = 0

    def __init__(self, runner: ModelRunner, context: Context) -> None:
        super().__init__(runner, context)
        self.linear_attn_backend = _Mixers()
        self._slots: HybridReqToTokenPool = runner.req_to_token_pool
        pool, caches = self._slots.mamba_pool, caches_of(runner.model_config)
        # The first slot is for padding.
        slots = pool.size + 1 + self.spare_slots
        self._states = _States(caches.states, slots, context)
        pool.register_slot_state(self._states)
        pool.mem_usage += slots * caches.slot_bytes() / 2**30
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
            self._copies = own[rows], forward_batch.mamba_track_indices[rows]
        return batch

    def finish_step(self) -> None:
        """Takes the snapshots that are due at the end of a row."""
        if self._copies:
            self._states.copy_slots(*self._copies)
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
