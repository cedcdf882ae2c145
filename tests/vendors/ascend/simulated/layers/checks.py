"""Runs an op's calls on the kernel and on the reference, eagerly and through graphs."""

import torch

from dlpatch.kernels.conformance.call import difference
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.vendors.ascend import simulator, vendor
from dlpatch.vendors.ascend.simulator.counts import AI_CPU, GRAPH_REPLAYS, WAITS

from ..common import build

DTYPE = getattr(torch, vendor.limits().dtypes[0])


def counts():
    torch.npu.synchronize()
    return simulator.counts_so_far()


def assert_alike(found, expected, tolerance, label=""):
    error, fault = difference(found, expected)
    assert error <= tolerance, (label, error, fault)


def check(call):
    """Compares the kernel with the reference. Returns what the simulator counted for the kernel."""
    kernel, placed = build(call.contract, call.spec), call.to("npu")
    arguments, before = placed.prepared(kernel), counts()
    result = kernel(*arguments)
    if type(kernel) is not call.contract:
        assert not (simulator.counts_so_far() - before)[WAITS], call.label
    counted = counts() - before
    reference, on_host = call.contract(call.spec, vendor.limits()), call.to("cpu")
    found = reference.comparable(None if result is None else result.cpu(), on_host.arguments)
    found += [placed.arguments[name] for name in kernel.caches]
    assert_alike(found, on_host.run(reference), call.tolerance, call.label)
    return counted


def check_in_graphs(device, call, by_token, steps):
    """Decodes `steps` in one padded graph. `by_token` names the arguments that have a row for each token."""
    kernel, reference = build(call.contract, call.spec), call.contract(call.spec, vendor.limits())
    placed, on_host = call.to("npu").arguments, call.to("cpu").arguments

    def forward(batch, *rows):
        # The layer is in the second of two cache groups.
        return kernel(*(placed | dict(zip(by_token, rows, strict=True)) | {"batch": batch.group(1)}).values())

    blocks = steps[0].block_table.shape[1]
    graphs = DecodeGraphs(
        forward, device.new_graph, max_batch=8, max_blocks=blocks, block_size=128, spare_block=0
    )
    before = counts()
    for step in steps:
        batch = step.map_tensors(torch.zeros_like).to("npu").replace(others=[step.to("npu")])
        arguments = on_host | {name: on_host[name][: len(step)] for name in by_token} | {"batch": step}
        result = graphs(batch, *(arguments[name].npu() for name in by_token)).cpu()
        found, expected = (
            reference.comparable(x, arguments) for x in (result, reference(*arguments.values()))
        )
        # Padding may leave anything in the first slot.
        found += [placed[name][1:] for name in kernel.caches]
        assert_alike(found, expected + [on_host[name][1:] for name in kernel.caches], call.tolerance)
    counted = counts() - before
    assert (counted[GRAPH_REPLAYS], counted[AI_CPU]) == (len(steps) - 1, 0)
    return counted
