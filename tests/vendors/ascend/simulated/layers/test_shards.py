"""Attention over one rank's shard of the cache, under each release and in graphs."""

from dataclasses import replace

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call, cases, copy_to
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.ops.shards.attention import latent_shard_arguments
from dlpatch.kernels.ops.sparse.attention import example_indices
from dlpatch.vendors.ascend import vendor
from dlpatch.vendors.ascend.simulator.counts import AI_CPU, GRAPH_REPLAYS

from ..common import build, not_310p, with_graphs
from .checks import DTYPE, assert_alike, counts

FUSED = "npu_fused_infer_attention_score"
SHARD = {"dtype": DTYPE, "scale": 0.07, "ranks": 2, "rank": 1, "interleave": 128}
LATENT = SHARD | {"heads": 4, "latent_dim": 512, "rope_dim": 64}
SPECS = {
    ops.ShardAttention: ops.ShardAttentionSpec(**SHARD, heads=4, kv_heads=1, head_dim=128),
    ops.ShardLatentAttention: ops.ShardLatentAttentionSpec(**LATENT),
    ops.ShardSparseAttention: ops.ShardSparseAttentionSpec(**LATENT, top_k=64),
    ops.ShardInt8SparseAttention: ops.ShardSparseAttentionSpec(**LATENT, top_k=64),
}
# The rank gains its first token of a sequence, and loses it again, between replays.
KV_LENS = [[20, 300, 1], [128, 301, 2], [129, 385, 140], [600, 7, 141]]


def has_kernel(contract, cann):
    return contract is ops.ShardAttention or (contract is ops.ShardLatentAttention and cann != "8.3")


def assert_right(call):
    kernel, before = build(call.contract, call.spec), counts()
    found = call.to("npu").run(kernel)
    assert_alike(found, call.run(call.contract(call.spec, vendor.limits())), call.tolerance, call.label)
    return counts() - before


@not_310p
@pytest.mark.parametrize("contract", [ops.ShardAttention, ops.ShardLatentAttention])
def test_the_cases(cann, contract):
    counted = [assert_right(call)[FUSED] for call in cases(contract, DTYPE, vendor.limits())]
    assert counted[:3] == ([1, 1, 0] if has_kernel(contract, cann) else [0, 0, 0])


@not_310p
def test_the_heads_of_deepseek_and_qwen3_5_on_sixteen_ranks(cann):
    latent = replace(SPECS[ops.ShardLatentAttention], heads=128, ranks=16, rank=15, interleave=1)
    grouped = replace(SPECS[ops.ShardAttention], heads=16, head_dim=256, ranks=8, rank=7)
    for contract, spec in ((ops.ShardLatentAttention, latent), (ops.ShardAttention, grouped)):
        [(_, arguments, label)] = contract.trial(Inputs(DTYPE, vendor.limits()), spec)
        assert assert_right(Call(contract, spec, arguments, label))[FUSED] == has_kernel(contract, cann)


@with_graphs
@pytest.mark.parametrize("contract", SPECS)
def test_in_graphs(cann, contract, device):
    if contract is ops.ShardLatentAttention and cann == "8.3":
        pytest.skip("its reference cannot be captured")
    spec, make = SPECS[contract], Inputs(DTYPE, vendor.limits())
    batch = make.batch([(599, 1)] * 3, 128)
    if contract in (ops.ShardAttention, ops.ShardInt8SparseAttention):
        arguments = contract._arguments(make, spec, batch, 128)
    else:
        more = {"indices": example_indices(make, batch, 64)} if "top_k" in vars(spec) else {}
        arguments = latent_shard_arguments(make, spec, batch, 128, **more)
    kernel, placed = build(contract, spec), [copy_to(x, "npu") for x in arguments.values()][:-1]
    by_token = [index for index, name in enumerate(list(arguments)[:-1]) if name not in contract.caches]

    def joined(output, logs):
        return torch.cat((output.float(), logs[..., None]), -1)

    def forward(step, *rows):
        given = dict(enumerate(placed)) | dict(zip(by_token, rows, strict=True))
        return joined(*kernel(*given.values(), step))

    graphs = DecodeGraphs(forward, device.new_graph, max_batch=4, max_blocks=3, block_size=256, spare_block=0)
    before = counts()
    for lengths in KV_LENS:
        step = batch.replace(kv_lens=lengths)
        found = graphs(step.to("npu"), *(placed[index] for index in by_token)).cpu()
        output, logs = contract(spec, vendor.limits())(*(arguments | {"batch": step}).values())
        assert_alike([found[..., :-1], found[..., -1]], [output.float(), logs], contract.tolerance(DTYPE))
    counted = counts() - before
    assert (counted[GRAPH_REPLAYS], counted[AI_CPU]) == (len(KV_LENS) - 1, 0)
