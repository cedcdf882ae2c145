"""Capture and replay, and the count of synchronisations."""

import pytest
import torch

from dlpatch.errors import SimulatorError
from dlpatch.kernels.graph import CannotCapture
from dlpatch.vendors.ascend import simulator
from tests.kernels import counting

from .common import half, not_310p, with_graphs
from .decoding import Decoder

SYNCS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "a mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "a list of indices": lambda x: x[[0]],
    "a new tensor": lambda x: torch.tensor([1], device="npu"),
    "a copy from pageable memory": lambda x: torch.ones(2).to("npu", non_blocking=True),
    "the stream": lambda x: torch.npu.current_stream().synchronize(),
}


@with_graphs
def test_capture_runs_nothing_and_a_replay_reads_the_memory_anew():
    table, rows, total = (
        half(8, 4),
        torch.zeros(2, dtype=torch.long, device="npu"),
        torch.zeros(1, device="npu"),
    )
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = table[rows + 1] * 2
        total += 1
    assert total.item() == 0
    for replays, wanted in enumerate([[0, 1], [6, 3]], 1):
        rows.copy_(torch.tensor(wanted))
        graph.replay()
        assert torch.equal(result.cpu(), table.cpu()[torch.tensor(wanted) + 1] * 2)
        assert total.item() == replays


@with_graphs
@pytest.mark.parametrize("name", SYNCS)
def test_a_synchronisation_during_capture_is_refused(name):
    x = half(2, 4)
    with (
        pytest.raises((SimulatorError, RuntimeError), match="a synchronisation during capture"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        SYNCS[name](x)
    assert (x + 1).isfinite().all()


@with_graphs
def test_lengths_freeze_at_capture_unless_they_are_updated(device, monkeypatch):
    decoder = Decoder()
    graphs = decoder.graphs(device)
    for length in (5, 9, 2):
        torch.testing.assert_close(graphs(*decoder.step(length)).cpu(), decoder(*decoder.step(length)).cpu())
    monkeypatch.setattr(torch.npu.NPUGraph, "update", lambda self, cpu_update_input: None)
    assert not torch.allclose(graphs(*decoder.step(30)).cpu(), decoder(*decoder.step(30)).cpu(), atol=0.01)


@with_graphs
def test_each_step_takes_effect_once(device):
    counting.assert_each_step_counts_once(device.new_graph, "npu")
    counting.assert_each_step_counts_once_when_refused(device.new_graph, counting.refuse, "npu")


@not_310p
def test_blocking_launches_switch_graphs_off(device, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    with pytest.raises(CannotCapture, match="ASCEND_LAUNCH_BLOCKING=1"):
        device.new_graph()


@pytest.fixture
def counted():
    """Runs a decode pass that ends with `more`, and returns what the simulator counted in it."""
    hooks = simulator._machines[0].passes.watch()

    def run(more):
        decoder = Decoder(more)
        step, before = decoder.step(7), simulator.counts_so_far()
        decoder(*step)
        return simulator.counts_so_far() - before

    yield run
    for hook in hooks:
        hook.remove()


def test_the_kernels_of_a_decode_pass_never_synchronise(counted):
    pinned = torch.ones(2).pin_memory()
    counts = counted(lambda x: pinned.to("npu", non_blocking=True))
    assert (counts["decode passes"], counts["syncs in decode passes"]) == (1, 0)
    assert (counts["npu_rms_norm"], counts["npu_scatter_nd_update_"]) == (1, 2)


@pytest.mark.parametrize("name", SYNCS)
def test_a_synchronisation_in_a_decode_pass_is_counted(counted, name):
    counts = counted(SYNCS[name])
    assert counts["syncs in decode passes"] >= 1
    assert any(key.startswith("sync at") for key in counts)
