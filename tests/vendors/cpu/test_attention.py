"""Sparse attention and the variants of attention: ties, graphs, real sizes and bad indices."""

import pytest
import torch

from dlpatch.errors import KernelError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call, difference
from dlpatch.kernels.graph import capture_refusals
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu.graph import CpuGraph
from tests.vendors.cpu.native import native
from tests.vendors.cpu.ragged_layers import index, sparse_attention

F32, BF16 = torch.float32, torch.bfloat16
INDEX = ops.IndexSpec(dtype=F32, heads=4, head_dim=32, top_k=8)
SPARSE = ops.SparseLatentAttentionSpec(dtype=F32, heads=2, latent_dim=32, rope_dim=32, scale=0.1, top_k=8)
HEADS = {"dtype": F32, "heads": 4, "kv_heads": 2, "head_dim": 32, "scale": 0.2}
THREADS = pytest.mark.parametrize("threads", [1, 3])


@pytest.fixture
def make():
    return Inputs(F32, Limits())


@pytest.mark.parametrize("weight", [0.0, -0.0, torch.nan, torch.inf, -torch.inf])
def test_scores_that_give_no_order_still_give_distinct_positions(weight, make, isas, choose_isa):
    _, _, arguments = index(make, INDEX, [(1100, 1)], 16)
    arguments["weights"].fill_(weight)
    for isa in isas:
        choose_isa(isa)
        chosen = set(native(ops.IndexTopK, INDEX)(**arguments)[0].tolist())
        assert len(chosen) == INDEX.top_k and chosen <= set(range(1101))


def test_the_best_positions_are_kept_beside_a_tie(make, isas, choose_isa):
    batch, cache = make.batch([(1099, 1)], 1100), torch.ones(2, 1100, 1, 32)
    cache[1, [1099, 500, 3]] = 2
    cache[1, :2] = 0.5
    for isa in isas:
        choose_isa(isa)
        chosen = native(ops.IndexTopK, INDEX)(torch.ones(1, 4, 32), torch.ones(1, 4), cache, batch)
        assert chosen.tolist() == [[2, 3, 4, 5, 6, 7, 500, 1099]]


def test_fillers_may_stand_anywhere(make, assert_match):
    _, _, arguments = sparse_attention(make, SPARSE, [(40, 2)], 16)
    arguments["indices"][:, [1, 4]] = -1
    assert_match([Call(ops.SparseLatentAttention, SPARSE, arguments, "fillers")])


@THREADS
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([41, 0], "index 41 is outside the positions 0 to 40"),
        ([0, 2**31 - 1], "index 2147483647 is outside"),
        ([0, -2], "index -2 is outside"),
        ([-1, -1], "token 0 has no position"),
    ],
)
def test_a_bad_index(indices, message, make, threads):
    torch.set_num_threads(threads)
    _, _, arguments = sparse_attention(make, SPARSE, [(40, 2)], 16)
    arguments["indices"][0] = torch.tensor(indices).repeat(4)
    with pytest.raises(KernelError, match=message):
        native(ops.SparseLatentAttention, SPARSE)(**arguments)


@THREADS
@pytest.mark.parametrize("block", [-1, 5])
@pytest.mark.parametrize(("call", "spec"), [(index, INDEX), (sparse_attention, SPARSE)])
def test_a_bad_block(call, spec, block, make, threads):
    torch.set_num_threads(threads)
    contract, _, arguments = call(make, spec, [(40, 2)], 16)
    arguments["batch"].block_table.fill_(block)
    with pytest.raises(KernelError, match=f"block {block} of sequence 0 is outside the cache of 5"):
        native(contract, spec)(**arguments)


def test_entries_are_bounded_by_the_table_and_not_by_the_lengths(make, assert_match):
    spec = ops.PartialAttentionSpec(dtype=F32, heads=2, head_dim=32, scale=0.1)
    batch = make.batch([(0, 5)], 2).replace(kv_lens=[2], block_table=torch.tensor([[1]], dtype=torch.int32))
    indices = torch.tensor([[-1, -1], [-1, -1], [0, -1], [0, -1], [1, 0]], dtype=torch.int32)
    arguments = {"query": make.normal(5, 2, 32), "cache": make.normal(2, 2, 1, 32), "indices": indices}
    assert_match([Call(ops.PartialAttention, spec, arguments | {"batch": batch}, "two entries")])
    indices[4, 0] = 2
    with pytest.raises(KernelError, match="index 2 is outside the positions 0 to 1"):
        native(ops.PartialAttention, spec)(**arguments, batch=batch)


def test_a_bad_slot_leaves_the_indexers_cache_as_it_was(make):
    batch, cache = make.batch([(0, 2)], 16), torch.zeros(2, 16, 1, 8)
    batch.slots[1] = 32
    with pytest.raises(KernelError, match="slot 32 is outside the cache of 32"):
        native(ops.IndexCacheWrite, ops.IndexCacheSpec(dtype=F32, head_dim=8))(torch.ones(2, 8), cache, batch)
    assert not cache.any()


@pytest.mark.parametrize(("first", "stop"), [(-1, 5), (5, 6), (0, 4), (0, 7), (0, 2**31 - 1)])
def test_a_bad_span(first, stop, make):
    batch, cache = make.batch([(4, 2)], 16), torch.ones(2, 16, 2, 32)
    attend = native(ops.SpanAttention, ops.AttentionSpec(**HEADS))
    with pytest.raises(KernelError, match="a span must hold its token"):
        attend(torch.ones(2, 4, 32), cache, cache, [first, 0], [stop, 6], batch)


def test_an_encoder_may_have_fewer_tokens_than_the_decoder(make, assert_match):
    batch = make.batch([(0, 7), (40, 2)], 16).replace(kv_lens=[3, 42])
    caches = {name: make.cache(batch, 16, 2, 32) for name in ops.CrossAttention.caches}
    arguments = {"query": make.normal(9, 4, 32), **caches, "batch": batch}
    assert_match([Call(ops.CrossAttention, ops.AttentionSpec(**HEADS), arguments, "a short encoder")])


def test_spans_are_not_recorded(make):
    batch, cache = make.batch([(4, 1)], 16), torch.ones(2, 16, 2, 32)
    attend = native(ops.SpanAttention, ops.AttentionSpec(**HEADS))
    with capture_refusals() as refusals:
        attend(torch.ones(1, 4, 32), cache, cache, [0], [5], batch)
    assert refusals == ["attention over spans takes them from the host"]


@pytest.mark.parametrize("sink", [-torch.inf, -1e4, 1e4])
def test_sinks_far_from_zero(sink, make, assert_match):
    calls = list(ops.SinkAttention.trial(make, ops.AttentionSpec(**HEADS)))
    for _, arguments, _ in calls:
        arguments["sinks"][0] = sink
    assert_match(Call(ops.SinkAttention, *call) for call in calls)


def sparse_step(build, make):
    # With negative weights, many of the best scores would tie at zero.
    query, weights, queries = make.normal(3, 4, 32), make.normal(3, 4).abs(), make.normal(2, 3, 2, 32)
    key, (keys, *caches) = make.normal(3, 32), make.normal(3, 100, 16, 1, 32)

    def step(batch):
        build(ops.IndexCacheWrite, ops.IndexCacheSpec(dtype=F32, head_dim=32))(key, keys, batch)
        indices = build(ops.IndexTopK, INDEX)(query, weights, keys, batch)
        return build(ops.SparseLatentAttention, SPARSE)(*queries, *caches, indices, batch)

    return step


def pooled_step(build, make):
    query, weights, (cache, values) = (
        make.normal(3, 4, 32),
        make.normal(3, 4).abs(),
        make.normal(2, 100, 16, 1, 32),
    )
    sizes, bias = {"dtype": F32, "heads": 4, "head_dim": 32}, make.normal(4, 16)
    choose = build(ops.PooledTopK, ops.PooledIndexSpec(**sizes, top_k=8, pool=4))
    attend = build(ops.SparseAttention, ops.SparseAttentionSpec(**sizes, kv_heads=1, scale=0.2, top_k=11))
    in_part = build(ops.PartialAttention, ops.PartialAttentionSpec(**sizes, scale=0.2))
    pool = build(ops.PoolTokens, ops.PoolSpec(dtype=F32, size=8, ratio=4, overlaps=True))

    def step(batch):
        indices = choose(query, weights, cache, batch)
        results = attend(query, cache, values, indices, batch), *in_part(query, cache, indices, batch)
        return torch.cat([each.flatten(1) for each in (*results, pool(cache, bias, batch))], 1)

    return step


def variants_step(build, make):
    query, caches, by_head = make.normal(3, 4, 32), make.normal(2, 100, 16, 2, 32), make.normal(4).abs()
    spec, given = ops.AttentionSpec(**HEADS), (query, None, None, *caches)
    chunked = build(ops.ChunkedAttention, ops.ChunkedAttentionSpec(**HEADS, chunk_size=24))
    relative = build(ops.RelativeAttention, ops.RelativeAttentionSpec(**HEADS, rank=32, extent=32))
    table = make.normal(32, 32, scale=0.2)

    def step(batch):
        results = [
            build(each, spec)(*given, by_head, batch) for each in (ops.SinkAttention, ops.AlibiAttention)
        ]
        return torch.cat(
            (*results, chunked(*given, batch), relative(query, *caches, query, table, None, batch))
        )

    return step


@THREADS
@pytest.mark.parametrize("make_step", [sparse_step, pooled_step, variants_step])
def test_a_replay_follows_the_lengths(make_step, make, threads):
    torch.set_num_threads(threads)
    spare = ops.Spare(0, 16)
    step = make_step(native, Inputs(F32, Limits()))
    reference = make_step(lambda contract, spec: contract(spec, Limits()), Inputs(F32, Limits()))
    static = make.batch([(0, 1)], 16).new_static(3, 80, spare)
    graph = CpuGraph()
    with torch.inference_mode(), capture_refusals() as refusals:
        output = graph.capture(lambda: step(static), static)
    assert (graph.torch_calls, refusals) == ([], [])
    for cached in [(3, 20), (1100, 7, 8), (47, 48)]:
        batch = make.batch([(each, 1) for each in cached], 16)
        static.copy_from(batch, spare)
        graph.replay(static)
        error, problem = difference([output], [reference(batch.padded(3, spare))])
        assert error <= ops.PagedAttention.tolerance(F32), (cached, problem)


@pytest.mark.long
def test_deepseek_v32_at_32k_tokens(assert_match):
    make, lengths = Inputs(BF16, Limits()), [(32767, 1), (2040, 20)]
    indexer = ops.IndexSpec(dtype=BF16, heads=64, head_dim=128, top_k=2048)
    sizes = {"heads": 128, "latent_dim": 512, "rope_dim": 64, "scale": 0.07, "top_k": 2048}
    spec = ops.SparseLatentAttentionSpec(dtype=BF16, **sizes)
    calls = [index(make, indexer, lengths, 64), sparse_attention(make, spec, [(32767, 1), (2046, 3)], 64)]
    assert_match(Call(*call, "32k tokens") for call in calls)


@pytest.mark.long
def test_gpt_oss(assert_match):
    make, sizes = Inputs(BF16, Limits()), {"hidden_size": 2880, "intermediate_size": 2880}
    heads = {"dtype": BF16, "heads": 64, "kv_heads": 8, "head_dim": 64, "scale": 0.125}
    mlp = {"dtype": BF16, "experts": 4, "limit": 7.0, "alpha": 1.702, "beta": 1.0, "biased": True, **sizes}
    specs = [
        (ops.SinkAttention, ops.AttentionSpec(**heads)),
        (ops.SinkAttention, ops.AttentionSpec(**heads, sliding_window=128)),
        (ops.ClampedExperts, ops.ClampedExpertsSpec(**mlp)),
        (
            ops.QuantisedClampedExperts,
            ops.QuantisedClampedExpertsSpec(projection="fp4_linear", group_size=32, **mlp),
        ),
    ]
    assert_match(Call(contract, *call) for contract, spec in specs for call in contract.trial(make, spec))
