"""A capture that the runtime refuses."""

import gc

import pytest
import torch

from dlpatch.engines.shared import active
from dlpatch.engines.shared.resources.warm_up import warm_up
from dlpatch.kernels import fallbacks
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.vendors.ascend import simulator

from ..common import with_graphs
from ..decoding import Decoder

pytestmark = with_graphs


@pytest.fixture
def limit_graphs():
    # Graphs of earlier tests hold streams.
    gc.collect()
    limit = simulator._machines[0].runtime.limit_graphs
    yield limit
    limit(-1, False)


def started(device, forward, decoder):
    graphs = DecodeGraphs(forward, device.new_graph, max_batch=4, max_blocks=1, block_size=128, spare_block=0)
    with fallbacks.diverted() as reasons:
        warm_up(active.context(), lambda: graphs(*decoder.step(1)))
    return graphs, reasons


def replays_in_a_right_step(graphs, decoder):
    before = simulator.counts_so_far()
    torch.testing.assert_close(graphs(*decoder.step(7)).cpu(), decoder(*decoder.step(7)).cpu())
    return (simulator.counts_so_far() - before)["graph replays"]


@pytest.mark.parametrize(
    ("streams", "old_driver", "words"),
    [
        (0, False, "no stream left for a graph (error 207008)"),
        (2, False, "no stream left for a graph (error 207008)"),
        (-1, True, "Upgrade the driver to 25.5.1"),
        (-1, False, "a synchronisation during capture"),
    ],
)
def test_it_leaves_nothing_behind_and_says_why(device, limit_graphs, streams, old_driver, words):
    decoder, stream = Decoder(), torch.npu.current_stream()

    def forward(batch, x):
        large = x.new_empty(32 << 20)
        if "synchronisation" in words:
            x.sum().item()
        return decoder(batch, x) + large[:0].sum()

    decoder(*decoder.step(1))
    device.empty_cache()
    reserved = torch.npu.memory_reserved()
    limit_graphs(streams, old_driver)
    graphs, (reason,) = started(device, forward, decoder)
    assert words in reason
    assert (torch._C._len_torch_dispatch_stack(), torch.npu.current_stream()) == (0, stream)
    assert replays_in_a_right_step(graphs, decoder) == 0
    assert torch.rand(2, device="npu").isfinite().all()
    device.empty_cache()
    assert torch.npu.memory_reserved() < reserved + (32 << 20)

    # The graphs that were captured have given their streams back, and these three need them.
    limit_graphs(3, False)
    graphs, reasons = started(device, decoder, decoder)
    assert (reasons, replays_in_a_right_step(graphs, decoder)) == ([], 1)
