"""Sparse attention, sinks, ALiBi, spans, chunks and clamped experts, under each release and in graphs."""

from dataclasses import replace

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call, cases
from dlpatch.kernels.graph import capture_refusals
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.ops.attention import _paged_arguments
from dlpatch.vendors.ascend import simulator, vendor
from dlpatch.vendors.ascend.kernels.variants import masked
from dlpatch.vendors.ascend.simulator.counts import AI_CPU

from ..common import CHIP, build, not_310p, with_graphs
from .checks import DTYPE, check, check_in_graphs

FUSED = "npu_fused_infer_attention_score"
STEPS = [[(0, 13), (0, 150)], [(250, 45)], [(5, 1), (128, 1), (400, 1)], [(300, 1), (120, 140), (7, 1)]]
LONGEST = [(399, 1), (299, 1), (140, 1)]
KV_LENS = [[20, 99, 1], [128, 129, 100], [257, 130, 101], [400, 256, 141]]
HEADS = ops.AttentionSpec(dtype=DTYPE, heads=4, kv_heads=2, head_dim=64, scale=0.15)
CHUNKED = ops.ChunkedAttentionSpec(dtype=DTYPE, heads=4, kv_heads=2, head_dim=64, scale=0.15, chunk_size=128)
SINKS = {
    "gpt-oss": replace(HEADS, sliding_window=100),
    "full": HEADS,
    "float16": replace(HEADS, dtype=torch.float16, sliding_window=100),
    "alone": replace(HEADS, heads=2, head_dim=96, sliding_window=100),
}
INDEXER = ops.IndexSpec(dtype=DTYPE, heads=8, head_dim=128, top_k=110)
SPARSE = ops.SparseLatentAttentionSpec(
    dtype=DTYPE, heads=2, latent_dim=512, rope_dim=64, scale=0.05, top_k=110
)


@pytest.fixture(autouse=True)
def mixed_batches(monkeypatch):
    monkeypatch.setattr(simulator._machines[0], "refuses_mixed_batch", False)


def call_of(contract, spec, lengths):
    make = Inputs(spec.dtype, vendor.limits())
    batch = make.batch(lengths, 128)
    if contract is ops.IndexTopK:
        calls = contract._calls(make, spec, [(batch, 128, "")], spec.dtype)
    elif contract is ops.SparseLatentAttention:
        calls = [(spec, contract._arguments(make, spec, batch, 128), "")]
    else:
        calls = [(spec, _paged_arguments(make, spec, batch, 128), "")]
    if contract is ops.SinkAttention:
        calls = contract._with_sinks(make, calls)
    elif contract in (ops.AlibiAttention, ops.SpanAttention):
        calls = (contract._with_slopes if contract is ops.AlibiAttention else contract._with_spans)(calls)
    [(_, arguments, _)] = calls
    return Call(contract, spec, arguments, str(lengths))


def in_graphs(device, contract, spec, by_token):
    call = call_of(contract, spec, LONGEST)
    steps = [call.arguments["batch"].replace(kv_lens=lengths) for lengths in KV_LENS]
    return check_in_graphs(device, call, by_token, steps)


@not_310p
@pytest.mark.parametrize("name", SINKS)
def test_sinks(cann, name, reasons):
    for lengths in STEPS:
        counted = check(call_of(ops.SinkAttention, SINKS[name], lengths))
        is_native = name in ("gpt-oss", "full") and cann != "8.3"
        assert (counted[f"{FUSED}_v2"], bool(counted[FUSED])) == (is_native, not is_native)
    assert not reasons


@with_graphs
@pytest.mark.parametrize("name", SINKS)
def test_sinks_in_graphs(cann, name, device, reasons):
    in_graphs(device, ops.SinkAttention, SINKS[name], ["query"])
    assert not reasons


@not_310p
@pytest.mark.parametrize("size", [64, 80])
@pytest.mark.parametrize("contract", [ops.AlibiAttention, ops.SpanAttention])
def test_masks_in_several_pieces(cann, contract, size, reasons, monkeypatch):
    # That leaves a last piece of one query, which takes another path through the op.
    monkeypatch.setattr(masked, "_MOST_SCORES", 44 * 295 * (4 if contract is ops.AlibiAttention else 1))
    for lengths in STEPS[1:]:
        assert check(call_of(contract, replace(HEADS, head_dim=size), lengths))[FUSED]
    assert not reasons


@with_graphs
def test_alibi_in_graphs(cann, device, reasons):
    assert in_graphs(device, ops.AlibiAttention, HEADS, ["query"])[FUSED] == len(KV_LENS)
    assert not reasons


@not_310p
def test_chunks(cann, reasons):
    for lengths in STEPS:
        assert check(call_of(ops.ChunkedAttention, CHUNKED, lengths))[FUSED]
    assert not reasons


@with_graphs
def test_a_graph_gives_chunked_and_full_layers_each_their_own_lengths(cann, device, reasons, monkeypatch):
    full, kernel = build(ops.PagedAttention, HEADS), type(build(ops.ChunkedAttention, CHUNKED))

    def beside(plain, chunked):
        return lambda self, *arguments: plain(*arguments) + chunked(self, *arguments) + plain(*arguments)

    reference = ops.PagedAttention(HEADS, vendor.limits())
    monkeypatch.setattr(kernel, "__call__", beside(full, kernel.__call__))
    monkeypatch.setattr(ops.ChunkedAttention, "__call__", beside(reference, ops.ChunkedAttention.__call__))
    assert in_graphs(device, ops.ChunkedAttention, CHUNKED, ["query"])[FUSED] == 3 * len(KV_LENS)
    assert not reasons


@pytest.mark.parametrize(
    ("contract", "spec", "op"),
    [
        (ops.IndexTopK, INDEXER, "npu_lightning_indexer"),
        (ops.SparseLatentAttention, SPARSE, "npu_sparse_flash_attention"),
    ],
)
def test_sparse_ops(cann, contract, spec, op, reasons):
    for lengths in STEPS[2:]:
        assert check(call_of(contract, spec, lengths))[op] == (CHIP != "310P" and cann != "8.3")


@with_graphs
def test_the_indexer_in_graphs(cann, device, reasons):
    counted = in_graphs(device, ops.IndexTopK, INDEXER, ["query", "weights"])
    assert counted["npu_lightning_indexer"] == (0 if cann == "8.3" else len(KV_LENS))


@with_graphs
def test_sparse_attention_in_graphs(cann, device, reasons):
    call = call_of(ops.SparseLatentAttention, SPARSE, [(199, 1), (299, 1), (140, 1)])
    steps = [
        call.arguments["batch"].replace(block_table=call.arguments["batch"].block_table.clone())
        for _ in range(3)
    ]
    steps[2].block_table[:2, 0] = steps[2].block_table[:2, 0].flip(0)
    counted = check_in_graphs(device, call, ["query_latent", "query_rope", "indices"], steps)
    assert counted["npu_sparse_flash_attention"] == (0 if cann == "8.3" else 3)


def test_an_indexer_without_the_op_keeps_a_long_table_out_of_graphs(reasons):
    call = call_of(ops.IndexTopK, replace(INDEXER, head_dim=64), LONGEST).to("npu")
    *tensors, batch = call.arguments.values()
    for blocks, is_refused in (256, False), (257, True):
        table = torch.nn.functional.pad(batch.block_table, (0, blocks - batch.block_table.shape[1]), value=-7)
        with capture_refusals() as refusals:
            build(ops.IndexTopK, call.spec)(*tensors, batch.replace(block_table=table, static=True))
        assert bool(refusals) == is_refused


def test_an_indexer_over_blocks_of_few_pooled_keys(reasons):
    make = Inputs(DTYPE, vendor.limits())
    [(spec, arguments, _)] = ops.IndexTopK._calls(make, INDEXER, [(make.batch(LONGEST, 8), 8, "")], DTYPE)
    assert not check(Call(ops.IndexTopK, spec, arguments))["npu_lightning_indexer"] and reasons


def test_clamped_experts(cann):
    counted = check(next(cases(ops.ClampedExperts, DTYPE, vendor.limits())))
    assert (counted["npu_grouped_matmul"], counted[AI_CPU]) == (2, 0)
    assert counted["npu_clipped_swiglu"] == (CHIP != "310P" and cann != "8.3")
