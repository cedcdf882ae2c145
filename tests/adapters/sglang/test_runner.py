"""The parts of a step that need no engine: its batch, its pages and its seeded draws."""

from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.sglang.runner import paging, sampling
from dlpatch.engines.sglang.runner.batch import build_batch


def request_table(page_size):
    """Returns SGLang's table of slots for three requests with two pages each."""
    pages = torch.tensor([[3, 1], [2, 6], [5, 4]])
    return (pages[:, :, None] * page_size + torch.arange(page_size)).flatten(1)


def forward_batch(requests, kv_lens, slots, new_lens=None):
    return SimpleNamespace(
        forward_mode=SimpleNamespace(is_decode=lambda: new_lens is None),
        req_pool_indices=torch.tensor(requests),
        seq_lens_cpu=torch.tensor(kv_lens),
        extend_seq_lens_cpu=new_lens,
        out_cache_loc=slots,
    )


@pytest.mark.parametrize("page_size", [4, 16, 128])
def test_a_prefill_has_the_pages_of_its_requests_in_their_order(page_size):
    table = request_table(page_size)
    slots = torch.cat([table[2, page_size : page_size + 2], table[0, :3]])
    batch = build_batch(forward_batch([2, 0], [page_size + 2, 3], slots, [2, 3]), table, page_size)
    assert (batch.query_lens, batch.kv_lens) == ([2, 3], [page_size + 2, 3])
    assert batch.block_table.tolist() == [[5, 4], [3, 1]]
    assert batch.slots.tolist() == slots.tolist()
    assert batch.block_table.dtype == batch.slots.dtype == torch.int32


def test_a_decode_has_one_token_a_request_and_only_the_pages_in_use():
    batch = build_batch(forward_batch([1, 0], [4, 2], torch.tensor([11, 13])), request_table(4), 4)
    assert batch.is_decode and batch.query_lens == [1, 1]
    assert batch.block_table.tolist() == [[2], [3]]


@pytest.mark.parametrize(
    ("lengths", "free_pages", "expected"),
    [([5, 3, 9], [7, 2, 9], [28, 62, 8]), ([6, 3, 10], [], [44, 62, 84])],
    ids=["some open a page", "no page is free"],
)
def test_a_decode_takes_the_next_slot_or_opens_a_free_page(lengths, free_pages, expected):
    slots = torch.empty(3, dtype=torch.int64)
    launch = paging.Launchable(paging.allocate_decode)[(3,)]
    launch(torch.tensor(lengths), torch.tensor([43, 61, 83]), torch.tensor(free_pages), slots, 4, 4)
    assert slots.tolist() == expected


def test_a_seed_draws_the_same_token_from_sorted_probabilities():
    probabilities = torch.rand(20, 50, generator=torch.Generator().manual_seed(0)).softmax(-1)
    seeds, positions = torch.arange(20), torch.full((20,), 3)
    expected = sampling.draw_seeded(probabilities.log(), seeds, positions)
    tokens, weights = sampling.draw_seeded_from_sorted(*probabilities.sort(descending=True), seeds, positions)
    assert tokens.tolist() == expected.flatten().tolist() and len(set(tokens.tolist())) > 5
    assert torch.equal(weights, probabilities.gather(1, expected).flatten())


def test_any_seed_fits_int64_and_a_missing_one_is_random():
    seeds = sampling.seed_tensor([5, 2**64 + 7, -1, None, None], "cpu").tolist()
    assert seeds[:3] == [5, 7, 2**63 - 1] and seeds[3] != seeds[4]
