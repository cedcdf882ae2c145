"""Sparse attention over int8 caches, under each release and in graphs."""

from dataclasses import replace

import pytest
import torch

from dlpatch.kernels.conformance.call import Call, cases, difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.ops.sparse import int8
from dlpatch.vendors.ascend import vendor

from ..common import CHIP, build, with_graphs
from .checks import DTYPE, check, check_in_graphs
from .test_variants import INDEXER, KV_LENS, LONGEST, SPARSE, STEPS, mixed_batches  # noqa: F401

INDEX_OP, ATTENTION_OP = "npu_quant_lightning_indexer", "npu_kv_quant_sparse_flash_attention"


def call_of(contract, spec, lengths):
    make = Inputs(spec.dtype, vendor.limits())
    [(_, arguments, _)] = contract._calls(make, spec, [(make.batch(lengths, 128), 128, "")])
    return Call(contract, spec, arguments, str(lengths))


@pytest.mark.parametrize(
    ("contract", "spec", "op"),
    [(int8.Int8IndexTopK, INDEXER, INDEX_OP), (int8.Int8SparseLatentAttention, SPARSE, ATTENTION_OP)],
)
def test_the_ops(cann, contract, spec, op, reasons):
    for lengths in STEPS[2:]:
        assert check(call_of(contract, spec, lengths))[op] == (CHIP != "310P" and cann != "8.3")


@pytest.mark.skipif(CHIP == "310P", reason="It has neither op.")
def test_the_sizes_of_glm_5_beyond_its_top_k(reasons):
    lengths = [(4200, 3), (2047, 2), (30, 1)]
    assert check(call_of(int8.Int8IndexTopK, replace(INDEXER, heads=32, top_k=2048), lengths))[INDEX_OP]
    spec = replace(SPARSE, heads=64, top_k=2048)
    assert check(call_of(int8.Int8SparseLatentAttention, spec, lengths))[ATTENTION_OP]


@pytest.mark.parametrize("size", [2, 128, 656])
def test_bytes_are_written_as_they_are(size):
    call = call_of(int8.ByteCacheWrite, int8.RowSpec(dtype=DTYPE, size=size), STEPS[3])
    assert check(call)["npu_scatter_nd_update_"] == 1


def test_rows_are_rounded_to_the_nearest_step_and_nothing_else_passes(reasons):
    for call in cases(int8.RoundRows, DTYPE, vendor.limits()):
        reference = int8.RoundRows(call.spec, vendor.limits())
        values, scales = (x.cpu() for x in build(int8.RoundRows, call.spec)(call.to("npu").arguments["x"]))
        cut = (call.arguments["x"] / scales[..., None]).nan_to_num().to(torch.int8)
        results = (values, scales), (values, scales * 127 / 128), (cut, scales)
        errors = [
            difference(reference.comparable(x, call.arguments), call.run(reference))[0] for x in results
        ]
        assert [error > call.tolerance for error in errors] == [False, *[bool(len(values))] * 2]


@with_graphs
def test_the_indexer_in_graphs(cann, device, reasons):
    call = call_of(int8.Int8IndexTopK, INDEXER, LONGEST)
    steps = [call.arguments["batch"].replace(kv_lens=lengths) for lengths in KV_LENS]
    counted = check_in_graphs(device, call, ["query", "query_scales", "weights"], steps)
    assert counted[INDEX_OP] == (0 if cann == "8.3" else len(KV_LENS))


@with_graphs
def test_attention_in_graphs(cann, device, reasons):
    call = call_of(int8.Int8SparseLatentAttention, SPARSE, [(199, 1), (299, 1), (140, 1)])
    batch = call.arguments["batch"]
    steps = [batch.replace(block_table=batch.block_table.clone()) for _ in range(3)]
    steps[2].block_table[:2, 0] = steps[2].block_table[:2, 0].flip(0)
    counted = check_in_graphs(device, call, ["query_latent", "query_rope", "indices"], steps)
    assert counted[ATTENTION_OP] == (0 if cann == "8.3" else 3)
