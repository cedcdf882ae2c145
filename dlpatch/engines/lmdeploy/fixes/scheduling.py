"""Mends the ways in which the scheduler gives a sequence the wrong cache, or the wrong neighbours."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.inputs_maker import InputsMakerAsync
    from lmdeploy.pytorch.messages import SchedulerSequence
    from lmdeploy.pytorch.model_inputs import ModelInputs
    from lmdeploy.pytorch.paging.block_trie.trie import BlockTrie
    from lmdeploy.pytorch.paging.prefill_scheduler import _PrefillAdmissionAttempt

_INPUTS_MAKER = "lmdeploy.pytorch.engine.inputs_maker:InputsMakerAsync"


@pack.wrap(
    "lmdeploy.pytorch.paging.block_manager.window_block_manager:_num_blocks_to_drop",
    reason="For each block reserved ahead of a sequence, one that is still inside its sliding window is "
    "dropped, and the tokens go wrong.",
    remove_when="lmdeploy drops only the blocks before the window.",
)
def keep_window_blocks(original: Callable[[Any, int], int], seq: SchedulerSequence, window_size: int) -> int:
    before_window = (seq.num_history_ids - window_size - seq.num_ignored_history) // seq.block_size
    return max(0, min(original(seq, window_size), int(before_window)))


@pack.wrap(
    "lmdeploy.pytorch.paging.block_trie:BlockTrie.match",
    reason="A preempted sequence may still hold its blocks. If another has got further with the same tokens, "
    "its blocks are added after those, so the sequence reads the wrong ones.",
    remove_when="A prefix is matched only for a sequence that has no block of its own.",
)
def resume_on_own_blocks(
    original: Callable[[Any, Any], None], self: BlockTrie, seq: SchedulerSequence
) -> None:
    # Even a full block may not be in the prefix cache yet, and the match goes on from the last one that is.
    # Before 0.14, the decode node of a disaggregated pair passes its whole queue, which cannot be matched.
    if not isinstance(seq, list) and not len(seq.logical_blocks):
        original(self, seq)


@pack.wrap(
    f"{_INPUTS_MAKER}._make_forward_inputs",
    versions=">=0.12",
    reason="When the last running sequence is preempted and then computed again in chunks, the worker keeps "
    "it in the decode batch too. It then decodes on a cache that is half filled.",
    remove_when="A chunk drops the sequences that no longer run, as a whole prefill does.",
)
def forget_preempted_sequences(
    original: Callable[..., Any], self: InputsMakerAsync, *args: Any, **kwargs: Any
) -> Any:
    step = original(self, *args, **kwargs)
    if compat.step_is_prefill(step) and step["delta"] is None:
        step["delta"], self.running_seqs, _ = self.create_model_inputs_delta_valid_only()
    return step


@pack.wrap(
    f"{_INPUTS_MAKER}.update_running_seqs",
    versions=">=0.18",
    reason="A prompt without room for a token joins the worker's decode batch but not the scheduler's. "
    "Every later request then continues another's sequence.",
    remove_when="Both leave out the same sequences.",
)
def keep_batches_aligned(
    original: Callable[..., None],
    self: InputsMakerAsync,
    running: list[SchedulerSequence],
    inputs: ModelInputs | None,
) -> None:
    before = len(self.running_seqs)
    original(self, running, inputs)
    if inputs is None or inputs.logits_indices is not None or self.config.role.name == "Prefill":
        return
    if inputs.is_last_chunk or not inputs.is_chunk:
        self.running_seqs[before:] = running


@pack.wrap(
    "lmdeploy.pytorch.paging.prefill_scheduler:_PrefillAdmissionAttempt.run",
    versions=">=0.18",
    reason="A prefill that scores a prompt samples no token, so an ordinary request in it ends the engine's "
    "loop. Also, all its prompts get the greatest number of logprobs among them.",
    remove_when="One prefill can both score and sample.",
)
def score_prompts_apart(original: Callable[[Any], Any], self: _PrefillAdmissionAttempt) -> Any:
    from lmdeploy.pytorch.paging.prefill_scheduler import _PrefillAdmissionResult

    kind = self.seq.sampling_param.num_logprobs if self.seq.logprob_start_pos >= 0 else None
    if not self.batch_has_prefill:
        self.prefill_scheduler._dlpatch_batch_kind = kind
    return (
        original(self)
        if kind == self.prefill_scheduler._dlpatch_batch_kind
        else _PrefillAdmissionResult.skip()
    )


@pack.wrap(
    f"{_INPUTS_MAKER}.update_running_seqs",
    versions=">=0.14",
    reason="A prompt that is cancelled between two chunks joins the scheduler's decode batch but not the "
    "worker's. The next request then ends the engine's loop.",
    remove_when="Only a prompt's last chunk adds it to the batch.",
)
def forget_cancelled_chunks(
    original: Callable[..., None],
    self: InputsMakerAsync,
    running: list[SchedulerSequence],
    inputs: ModelInputs | None,
) -> None:
    before = len(self.running_seqs)
    original(self, running, inputs)
    if inputs is not None and inputs.is_chunk and not inputs.is_last_chunk:
        del self.running_seqs[before:]
