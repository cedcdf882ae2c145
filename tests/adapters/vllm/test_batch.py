"""The tensors of a step, and the graphs that may run it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean.batch import build_step, idle_step, pad_decode
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest
from dlpatch.engines.vllm.runner.graphs import decode_graphs
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu import vendor

CPU = torch.device("cpu")
BLOCK_SIZE = 4


def request(tokens, blocks=(1,), num_cached_tokens=0, drafts=(), first_row=0):
    sequence = SimpleNamespace(block_table=np.array(blocks, dtype=np.int32))
    return ScheduledRequest(sequence, first_row, num_cached_tokens, list(tokens), list(drafts), 1)


def test_each_token_gets_the_slot_of_its_position():
    requests = [request([10, 11, 12], [5, 2], num_cached_tokens=3), request([20], [7], num_cached_tokens=1)]
    step = build_step(requests, BLOCK_SIZE, CPU)
    assert (step.tokens.tolist(), step.positions.tolist()) == ([10, 11, 12, 20], [3, 4, 5, 1])
    assert (step.batch.query_lens, step.batch.kv_lens) == ([3, 1], [6, 2])
    assert step.batch.block_table.tolist() == [[5, 2], [7, 0]]
    assert step.batch.slots.tolist() == [23, 8, 9, 29]
    assert step.batch.slots.dtype == step.batch.block_table.dtype == torch.int32


def test_drafts_are_rows_of_one_token_so_that_the_step_is_a_decode():
    requests = [request([9, 5, 6], [3, 1], num_cached_tokens=3, drafts=[5, 6]), request([7], [2], 1)]
    batch = build_step(requests, BLOCK_SIZE, CPU).batch
    assert batch.is_decode and not batch.mixes_cached_prefill
    assert (batch.kv_lens, batch.slots.tolist()) == ([4, 5, 6, 2], [15, 4, 5, 9])
    assert batch.block_table.tolist() == [[3, 1], [3, 1], [3, 1], [2, 0]]


def test_padding_and_idle_steps_write_only_to_the_block_that_no_request_owns():
    step = pad_decode(build_step([request([9], [3, 1], num_cached_tokens=5)], BLOCK_SIZE, CPU), 3, BLOCK_SIZE)
    assert (step.tokens.tolist(), step.positions.tolist()) == ([9, 0, 0], [5, 0, 0])
    assert (step.batch.kv_lens, step.batch.slots.tolist()) == ([6, 1, 1], [5, 0, 0])
    assert step.batch.block_table.tolist() == [[3, 1], [0, 0], [0, 0]]
    idle = idle_step(CPU).batch
    assert idle.is_decode and (idle.block_table.tolist(), idle.slots.tolist()) == ([[0]], [0])


@pytest.mark.parametrize(
    ("limits", "eager", "largest"),
    [
        (Limits(captures_graphs=True), False, 12),
        (Limits(captures_graphs=True, max_graph_batch=8), False, 8),
        (Limits(captures_graphs=True), True, 0),
        (Limits(captures_graphs=False), False, 0),
    ],
)
def test_graphs_cover_each_draft_within_the_vendors_limits(limits, eager, largest):
    config = SimpleNamespace(
        num_speculative_tokens=2,
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
        scheduler_config=SimpleNamespace(max_num_seqs=4, max_num_batched_tokens=64),
        model_config=SimpleNamespace(enforce_eager=eager, max_model_len=6, runner_type="generate"),
    )
    graphs = decode_graphs(None, config, Context(vendor, limits), BLOCK_SIZE)
    last_token = request([1], [1, 2], num_cached_tokens=5)
    batches = [build_step([last_token] * rows, BLOCK_SIZE, CPU).batch for rows in range(1, 15)]
    assert [len(batch) for batch in batches if graphs.size_for(batch)] == list(range(1, largest + 1))


def test_grammar_masks_lose_the_rows_that_pad_a_request_with_fewer_drafts():
    masks = np.arange(6, dtype=np.int32)[:, None]
    assert compat.grammar_masks_by_row(masks, [1, 3]).ravel().tolist() == [0, 3, 4, 5]
    assert compat.grammar_masks_by_row(masks, [2, 4]).ravel().tolist() == [0, 1, 2, 3, 4, 5]
