"""Run on a simulated A3: four ranks send their tokens through the all-to-all ops."""

import os
import sys
from dataclasses import replace

import pytest
import torch
import torch_npu
from torch import distributed

from dlpatch.engines.shared import active
from dlpatch.errors import SimulatorError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.vendors.ascend.simulator import counts_so_far
from tests.kernels.exchange.ranks import Layer, on_ranks

RANKS = 4
SPEC = ops.ExpertsSpec(dtype=torch.float16, experts=8, hidden_size=1024, intermediate_size=64)
DECODES = [2, 2, 2, 2], [1, 7, 1, 3], [0, 0, 5, 0]
SENT, SORTED = "npu_moe_distribute_dispatch_v2", "npu_moe_init_routing_v2"


def counted(layer, *loads):
    before = counts_so_far()
    layer.check(*loads)
    torch.npu.synchronize()
    return counts_so_far() - before


def check_every_kind_of_experts(context, hosts):
    formats = {"w8a8_linear": None, "w4a8_linear": 64, "w4a16_linear": 32, "static_w8a8_linear": None}
    kinds = [(ops.Experts, SPEC), (ops.Experts, replace(SPEC, dtype=torch.bfloat16, experts=4))]
    for projection, group in formats.items():
        spec = ops.QuantisedExpertsSpec(**vars(SPEC), projection=projection, group_size=group)
        kinds.append((ops.QuantisedExperts, spec))
    for contract, spec in kinds:
        ran = counted(Layer(context, hosts, contract, spec), *DECODES)
        assert ran[SENT] == len(DECODES) and not any(name.startswith("Hccl") for name in ran), ran
        assert bool(ran[SORTED]) == ("static" in str(spec)), ran
        assert not [name for name in ran if "AI CPU" in name], ran
    assert fallbacks.recorded() == []


def check_a_graph(context, hosts):
    layer, counts = Layer(context, hosts, ops.Experts, SPEC), [3] * RANKS
    buffers = [each.npu() for each in layer.tokens(counts)]
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = layer.run(counts, buffers)
    for _ in range(2):
        tokens = layer.tokens(counts)
        for buffer, values in zip(buffers, tokens, strict=True):
            buffer.copy_(values)
        graph.replay()
        layer.assert_right(result, tokens)


def check_the_limit_of_the_buffer(context, hosts):
    os.environ["HCCL_BUFFSIZE"] = "1"
    layer = Layer(context, hosts, ops.Experts, replace(SPEC, experts=12))
    assert counted(layer, [14, 1, 1, 1])[SENT] == 1
    ran = counted(layer, [15, 1, 1, 1], [15] * RANKS)
    assert (ran[SENT], ran["HcclAllReduce"], ran["HcclReduceScatter"]) == (0, 1, 1), ran
    assert ("dispatch", "the op and HCCL_BUFFSIZE allow 14 tokens a rank") in fallbacks.recorded()
    del os.environ["HCCL_BUFFSIZE"]


def check_what_the_simulator_refuses(rank):
    def name_of(group):
        return group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)

    def send(name, *ids):
        x, ids = torch.ones(len(ids), 1024).half().npu(), torch.tensor(ids).int().npu()
        torch_npu.npu_moe_distribute_dispatch_v2(x, ids, name, RANKS, rank, 8)[0].cpu()

    with pytest.raises(SimulatorError, match="both collectives and the all-to-all ops"):
        send(name_of(distributed.group.WORLD), [0, 1])
    own = name_of(distributed.new_group())
    with pytest.raises(SimulatorError, match="an expert twice"):
        send(own, [1, 1])
    with pytest.raises(SimulatorError, match="alike on all ranks"):
        send(own, *[[0, 1]] * (1 + rank))


def run(rank, store):
    context = active.context()
    context.device.bind(rank, RANKS)
    distributed.init_process_group("hccl", f"file://{store}", rank=rank, world_size=RANKS)
    hosts = distributed.new_group(backend="gloo")
    check_every_kind_of_experts(context, hosts)
    check_a_graph(context, hosts)
    check_the_limit_of_the_buffer(context, hosts)
    check_what_the_simulator_refuses(rank)
    distributed.barrier(hosts)


if __name__ == "__main__":
    on_ranks(RANKS, run, sys.argv[1])
