"""Run on the simulator: two ranks check torch_npu's "hccl" backend, and print their devices."""

import multiprocessing
import sys

import pytest
import torch
from torch import distributed

from dlpatch.vendors.ascend import vendor
from dlpatch.vendors.ascend.simulator import counts_so_far
from dlpatch.vendors.ascend.workarounds.collectives import broadcast_by_gathering, reduce_int64_by_gathering


def check_everywhere(rank):
    def own(dtype=torch.float16):
        return torch.arange(4, dtype=dtype, device="npu") + 10 * rank

    total = own()
    distributed.all_reduce(total)
    assert total.tolist() == [10, 12, 14, 16]
    largest = own(torch.int32)
    distributed.all_reduce(largest, distributed.ReduceOp.MAX, group=distributed.new_group([0, 1]))
    assert largest.tolist() == [10, 11, 12, 13]
    both = own().new_empty(8)
    distributed.all_gather_into_tensor(both, own())
    assert both.tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
    distributed.all_gather(rows := [own(), own()], own())
    assert torch.cat(rows).tolist() == both.tolist()
    share = own().new_empty(2)
    distributed.reduce_scatter_tensor(share, own())
    assert share.tolist() == [[10, 12], [14, 16]][rank]
    distributed.reduce(total := own(), 1)
    assert total.tolist() == [[0, 1, 2, 3], [10, 12, 14, 16]][rank]
    message = own()
    (distributed.recv if rank else distributed.send)(message, 1 - rank)
    assert message.tolist() == [0, 1, 2, 3]
    distributed.barrier()
    assert counts_so_far()["HcclAllReduce"] >= 2


def check_a2(rank):
    values = torch.full((3,), rank + 1, device="npu")
    distributed.broadcast(values, 1)
    assert values.tolist() == [2, 2, 2]
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        total = values * (rank + 1)
        distributed.all_reduce(total)
    values.fill_(5)
    graph.replay()
    assert total.tolist() == [15, 15, 15]


def check_a_rank_that_never_waits(rank):
    """Rank 1 only launches, as lmdeploy's later ranks do. The wait of rank 0 must run its work."""
    hosts = distributed.new_group(backend="gloo")
    total = torch.full((3,), rank + 1.0, device="npu")
    for _ in range(3):
        distributed.all_reduce(total)
    before = counts_so_far()["waits"]
    if rank == 0:
        assert total.tolist() == [12, 12, 12]
    distributed.barrier(hosts)
    assert counts_so_far()["waits"] - before == 1 - rank


def check_310p(rank):
    values = torch.full((3,), rank + 1, device="npu")
    with pytest.raises(RuntimeError, match="a broadcast, which 310P"):
        distributed.broadcast(values, 1)
    with pytest.raises(RuntimeError, match="int64, which 310P"):
        distributed.all_reduce(values)
    reduce_int64_by_gathering(distributed.all_reduce, total := values.clone())
    assert total.tolist() == [3, 3, 3]
    reduce_int64_by_gathering(distributed.all_reduce, least := values.clone(), op=distributed.ReduceOp.MIN)
    assert least.tolist() == [1, 1, 1]
    broadcast_by_gathering(distributed.broadcast, values, src=1, async_op=True).wait()
    assert values.tolist() == [2, 2, 2]


def run(rank, store):
    device = vendor.device()
    device.bind(rank, 2)
    distributed.init_process_group(vendor.collective_backend, f"file://{store}", rank=rank, world_size=2)
    check_everywhere(rank)
    check_a_rank_that_never_waits(rank)
    (check_310p if vendor.facts()["chip"] == "310P" else check_a2)(rank)
    distributed.destroy_process_group()
    sys.stdout.write(f"{device.torch_device}\n")


if __name__ == "__main__":
    other = multiprocessing.get_context("fork").Process(target=run, args=(1, sys.argv[1]), daemon=True)
    other.start()
    run(0, sys.argv[1])
    other.join()
    sys.exit(other.exitcode)
