"""The batch that is made of vLLM's description of a step."""

from types import SimpleNamespace

import torch

from dlpatch.engines.vllm.runner.batch import build_batch, split_in_two

TABLE = [[5, 2, 9, 9], [7, 0, 9, 9], [3, 4, 9, 9]]


def batch_of(query_lens, kv_lens, max_verified=1, causal=True):
    step = SimpleNamespace(
        query_start_loc_cpu=torch.tensor([0, *query_lens]).cumsum(0),
        block_table_tensor=torch.tensor(TABLE, dtype=torch.int32),
        slot_mapping=torch.arange(-1, 20),
        causal=causal,
    )
    return build_batch(step, kv_lens, 4, max_verified)


def test_a_padded_slot_goes_to_the_spare_block_and_the_table_is_only_as_wide_as_needed():
    batch = batch_of([3, 1], [6, 2])
    assert (batch.query_lens, batch.kv_lens, batch.slots.tolist()) == ([3, 1], [6, 2], [0, 0, 1, 2])
    assert batch.block_table.tolist() == [[5, 2], [7, 0]] and batch.block_table.is_contiguous()
    assert batch.slots.dtype == torch.int32


def test_drafts_are_rows_of_one_token_and_prefills_stay_whole():
    batch = batch_of([3, 2, 4], [6, 2, 7], max_verified=3)
    assert (batch.query_lens, batch.kv_lens) == ([1, 1, 1, 2, 4], [4, 5, 6, 2, 7])
    assert batch.block_table[:, 0].tolist() == [5, 5, 5, 7, 3]


def test_each_row_of_a_block_that_is_not_causal_sees_all_of_it():
    batch = batch_of([3, 3], [6, 4], max_verified=4, causal=False)
    assert batch.is_decode and batch.kv_lens == [6, 6, 6, 4, 4, 4]


def test_a_batch_is_split_between_the_sequences_nearest_its_middle():
    first, second = split_in_two(batch_of([1, 2, 4], [5, 2, 4]))
    assert (first.query_lens, second.query_lens, second.slots.tolist()) == ([1, 2], [4], [2, 3, 4, 5])
    assert second.block_table.tolist() == [[3, 4]]


def test_the_second_half_of_a_single_sequence_reads_the_first_from_the_cache():
    first, second = split_in_two(batch_of([5], [8]))
    assert (first.query_lens, first.kv_lens, second.query_lens, second.kv_lens) == ([2], [5], [3], [8])
