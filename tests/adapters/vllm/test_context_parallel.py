"""Ranks that share out a cache give what one rank gives. Threads stand for the ranks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.shared.shards.ops import Group, ShardedContext
from dlpatch.engines.vllm.context_parallel.settings import refuse
from dlpatch.errors import UnsupportedError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.dispatch import Dispatcher
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.ops.shards.layout import ShardSpec

BLOCK, HEADS, DIM = 8, 2, 32
SPEC = ops.AttentionSpec(dtype=torch.float32, heads=HEADS, kv_heads=1, head_dim=DIM, scale=0.2)
LENGTHS = (90, 3, 41, 2)
# Each step has the sequence and its new tokens for each row.
STEPS = [
    [(0, 30), (1, 1), (2, 17)],
    [(1, 1), (3, 1), (0, 58), (2, 22)],
    [(0, 1), (1, 1), (2, 1), (3, 1)],
    [(0, 1), (2, 1)],
]


class Peers:
    def __init__(self, rank, board, barrier):
        self._rank, self._board, self._barrier = rank, board, barrier

    def _exchange(self, own):
        self._board[self._rank] = own
        self._barrier.wait()
        found = list(self._board)
        self._barrier.wait()
        return found

    def all_gather(self, own, dim):
        return torch.cat(self._exchange(own), dim)

    def all_reduce(self, own):
        return sum(self._exchange(own))

    def reduce_scatter(self, own, dim):
        return self.all_reduce(own).chunk(len(self._board), dim)[self._rank]


def context_of(shard, peers=None, layout="token_major", longest=100, is_whole=False):
    plain = SimpleNamespace(device=None, dispatcher=Dispatcher("test", [], Limits(cache_layout=layout)))
    return ShardedContext(plain, Group(shard, peers, longest, refuse), is_whole)


def slot_of(table, position, shard):
    def is_held(each):
        return each // shard.interleave % shard.ranks == shard.rank

    place = sum(map(is_held, range(position)))
    return int(table[place // BLOCK]) * BLOCK + place % BLOCK if is_held(position) else 0


def run_steps(context, shard, tokens, tables, is_whole):
    """Returns each step's result for this rank's heads. Slots that were never written hold NaN."""
    write = context.build(ops.CacheWrite, ops.CacheSpec(dtype=SPEC.dtype, kv_heads=1, head_dim=DIM))
    attend = context.build(ops.PagedAttention, SPEC)
    caches = torch.full((2, tables.numel() + 1, BLOCK, shard.ranks if is_whole else 1, DIM), torch.nan)
    cached, results = [0] * len(LENGTHS), []
    for step in STEPS:
        places = [(row, cached[row] + offset) for row, new in step for offset in range(new)]
        for row, new in step:
            cached[row] += new
        slots = torch.tensor([slot_of(tables[row], position, shard) for row, position in places]).int()
        rows = [row for row, _ in step]
        batch = ops.Batch([new for _, new in step], [cached[row] for row in rows], tables[rows], slots)
        given = torch.stack([tokens[row][position] for row, position in places])
        query, key, value = given[:, 2 + shard.rank * HEADS :][:, :HEADS], given[:, :1], given[:, 1:2]
        write(key, value, *caches, batch)
        results.append(attend(query, key, value, *caches, batch))
    return torch.cat(results)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(
    ("ranks", "interleave", "layout", "longest"),
    [(2, 1, "token_major", 1000), (3, 4, "head_major", 100), (4, 8, "nz", 100), (4, 1, "nz", 1000)],
)
def test_the_ranks_together_attend_as_one(ranks, interleave, layout, longest, is_whole):
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randn(length, 2 + ranks * HEADS, DIM, generator=generator) for length in LENGTHS]
    tables = (torch.randperm(len(LENGTHS) * 6, generator=generator) + 1).view(len(LENGTHS), -1).int()
    board, barrier = [None] * ranks, Barrier(ranks, timeout=20)

    def run_rank(rank):
        shard = ShardSpec(dtype=SPEC.dtype, ranks=ranks, rank=rank, interleave=interleave)
        context = context_of(shard, Peers(rank, board, barrier), layout, longest, is_whole)
        return run_steps(context, shard, tokens, tables, is_whole)

    with ThreadPoolExecutor(ranks) as pool:
        found = torch.cat(list(pool.map(run_rank, range(ranks))), 1)
    whole = [
        torch.nn.functional.scaled_dot_product_attention(
            x[:, 2:].transpose(0, 1), x[None, :, 0], x[None, :, 1], is_causal=True, scale=SPEC.scale
        ).transpose(0, 1)
        for x in tokens
    ]
    rows, expected = [iter(x) for x in whole], []
    for step in STEPS:
        expected += [next(rows[row]) for row, new in step for _ in range(new)]
    torch.testing.assert_close(found, torch.stack(expected))


@pytest.mark.parametrize(
    ("contract", "spec", "named"),
    [
        (ops.PagedAttention, replace(SPEC, sliding_window=8), "a sliding window"),
        (ops.SinkAttention, SPEC, "sink_attention"),
        (ops.Int8PagedAttention, SPEC, "int8_paged_attention"),
        (ops.SpanAttention, SPEC, "span_attention"),
    ],
)
def test_other_attention_is_refused_by_name(contract, spec, named):
    with pytest.raises(UnsupportedError, match=f"decode context parallelism with .*{named}"):
        context_of(ShardSpec(dtype=SPEC.dtype, ranks=2, rank=0)).build(contract, spec)
