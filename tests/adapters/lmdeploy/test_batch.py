"""A step of lmdeploy as a `Batch`, with blocks of four tokens."""

from types import SimpleNamespace

import torch

from dlpatch.engines.lmdeploy.decoding.history import add_tokens
from dlpatch.engines.lmdeploy.runner.batch import STATES_IN_A_SLOT, StepMetadata
from dlpatch.engines.lmdeploy.runner.lengths import CountedLengths


def step_of(query_lens, kv_lens, block_table, state_offsets=None):
    return SimpleNamespace(
        input_ids=torch.zeros(1, sum(query_lens)),
        q_seqlens=torch.tensor(query_lens),
        kv_seqlens=torch.tensor(kv_lens),
        q_start_loc=None,
        model_config=SimpleNamespace(),
        input_multimodals=None,
        state_offsets=state_offsets,
        block_offsets=torch.tensor(block_table),
        kv_caches=[[torch.zeros(10, 4, 1, 8)]],
        is_decoding=set(query_lens) == {1},
    )


def batch_of(query_lens, kv_lens, block_table):
    batch = StepMetadata.from_step(step_of(query_lens, kv_lens, block_table)).batch
    assert (batch.query_lens, batch.kv_lens, batch.block_table.tolist()) == (query_lens, kv_lens, block_table)
    assert batch.slots.dtype == batch.block_table.dtype == torch.int32
    return batch


def test_a_decode_writes_each_sequences_last_slot():
    assert batch_of([1, 1, 1], [4, 5, 1], [[7, 0], [2, 9], [3, 0]]).slots.tolist() == [31, 36, 12]


def test_a_sequence_keeps_its_state_slot_and_the_warm_up_gets_that_of_padding():
    batch = StepMetadata.from_step(step_of([1, 1], [4, 1], [[7], [0]], torch.tensor([3, -1]))).batch
    assert batch.state_reads.tolist() == batch.state_writes.tolist() == [3, 0]
    assert batch.state_reads.dtype == torch.int32


def test_counted_lengths_are_used_and_a_wrong_one_is_marked():
    counted, table = CountedLengths([1, 1], [4, 6]), [[7, 0], [2, 9]]
    assert StepMetadata.from_step(step_of([1, 1], [4, 5], table), counted).batch.kv_lens == [4, 6]
    assert counted.miscounted.tolist() == [False, True]
    assert StepMetadata.from_step(step_of([1, 1], [5, 7], table), counted).batch.kv_lens == [5, 7]
    assert not counted.miscounted.any()


def test_a_part_of_the_counted_step_reads_its_own_lengths():
    counted = CountedLengths([8], [8])
    assert StepMetadata.from_step(step_of([4], [4], [[7, 1]]), counted).batch.kv_lens == [4]


def test_a_prefill_starts_after_its_cached_tokens_and_crosses_blocks():
    batch = batch_of([5, 3, 1], [5, 6, 2], [[7, 1], [2, 9], [3, 0]])
    assert batch.slots.tolist() == [28, 29, 30, 31, 4, 11, 36, 37, 13]


def test_each_draft_is_a_row_that_goes_on_from_the_state_before_it():
    step = step_of([3, 3], [5, 9], [[7, 1], [2, 9]], torch.tensor([1, 2]))
    step.is_decoding, vars(step.model_config)[STATES_IN_A_SLOT] = True, 3
    metadata = StepMetadata.from_step(step)
    batch = metadata.batch
    assert batch.is_decode and batch.kv_lens == [3, 4, 5, 7, 8, 9]
    # The last token lies beyond its sequence's blocks, in the spare one.
    assert batch.slots.tolist() == [30, 31, 4, 38, 39, 0]
    assert batch.state_reads.tolist() == [5, 3, 4, 6, 7, 8]
    assert batch.state_writes.tolist() == [3, 4, 5, 7, 8, 6]
    assert metadata.unmasked.device_kv_lens.tolist() == [5, 5, 5, 9, 9, 9]


def test_accepted_drafts_join_each_rows_history_behind_its_padding():
    known = torch.tensor([[-1, 5], [6, 7]])
    inputs = SimpleNamespace(num_ignore_eos=torch.tensor([4, 0]), all_ids=None, generated_ids=known)
    add_tokens(inputs, torch.tensor([[8, 9, -1], [3, -1, -1]]), torch.tensor([2, 0]))
    assert inputs.generated_ids.tolist() == [[-1, -1, 5, 8, 9], [-1, -1, -1, 6, 7]]
    assert inputs.num_ignore_eos.tolist() == [2, 0] and inputs.all_ids is None
