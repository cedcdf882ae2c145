"""The parts of a step that need no engine: its batch, its pages and its seeded draws."""

from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.sglang.runner import paging, sampling
from dlpatch.engines.sglang.runner.batch import build_batch
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.sampling import draw
from dlpatch.kernels import fallbacks
from tests.adapters.shared.test_attention import WithoutKernels


def request_table(page_size):
    """Returns SGLang's table of slots for three requests with two pages each."""
    pages = torch.tensor([[3, 1], [2, 6], [5, 4]])
    return (pages[:, :, None] * page_size + torch.arange(page_size)).flatten(1)


def forward_batch(requests, kv_lens, slots, new_lens=None):
    return SimpleNamespace(
        forward_mode=SimpleNamespace(is_decode_or_idle=lambda: new_lens is None),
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


@pytest.fixture
def context():
    with fallbacks.diverted():
        yield Context(WithoutKernels())


def test_top_p_counts_all_tokens_and_a_greedy_request_takes_the_first_of_a_tie(context):
    # Of the best three, the first two have 0.78. Of all tokens they have 0.7, which is less than top-p.
    probabilities = torch.tensor([[0.2, 0.35, 0.35, 0.1]]).repeat(300, 1)
    top_ks, top_ps = torch.tensor([3, 1, 4] * 100), torch.tensor([0.75, 1, 0.5] * 100)
    steps = torch.arange(300)
    tokens = sampling.sample_by_the_ops(
        context, probabilities, top_ks, top_ps, None, False, steps, steps, None
    )
    assert [set(column) for column in tokens.view(-1, 3).T.tolist()] == [{0, 1, 2}, {1}, {1, 2}]


def test_a_seed_draws_the_same_token_from_sorted_probabilities(context):
    probabilities = torch.rand(20, 50, generator=torch.Generator().manual_seed(0)).softmax(-1)
    seeds, positions = torch.arange(20), torch.full((20,), 3)
    expected = draw(context, probabilities.log(), seeds, positions)[:, None]
    tokens, weights = sampling.draw_seeded_from_sorted(
        context, *probabilities.sort(descending=True), seeds, positions
    )
    assert tokens.tolist() == expected.flatten().tolist() and len(set(tokens.tolist())) > 5
    assert torch.equal(weights, probabilities.gather(1, expected).flatten())


def test_any_seed_fits_int64_and_a_missing_one_is_random():
    seeds = sampling.seed_tensor([5, 2**64 + 7, -1, None, None], "cpu").tolist()
    assert seeds[:3] == [5, 7, 2**63 - 1] and seeds[3] != seeds[4]
