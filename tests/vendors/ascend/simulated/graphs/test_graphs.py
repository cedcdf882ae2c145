"""Capture, update and replay."""

import pytest
import torch
import torch_npu

from dlpatch.errors import SimulatorError
from dlpatch.kernels.graph import CannotCapture
from dlpatch.vendors.ascend import simulator
from dlpatch.vendors.ascend.simulator.counts import EARLY_UPDATES
from tests.kernels import counting

from ..common import SYNCS, half, not_310p, with_graphs
from ..decoding import Decoder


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
def test_replays_that_are_queued_together_each_get_their_own_lengths(device):
    decoder, lengths = Decoder(), (5, 9, 2, 30, 17)
    graphs, steps = decoder.graphs(device), [decoder.step(length) for length in lengths]
    for step in steps:
        graphs(*step)
    before = simulator.counts_so_far()
    results = [graphs(*step).clone() for step in steps]
    counts = simulator.counts_so_far() - before
    assert (counts["graph replays"], counts["waits"], counts[EARLY_UPDATES]) == (5, 0, 0)
    for step, result in zip(steps, results, strict=True):
        torch.testing.assert_close(result.cpu(), decoder(*step).cpu())


class Attention:
    """A graph of one attention call, with torch_npu's own update."""

    def __init__(self):
        self.query, self.cache = half(1, 2, 128), half(1, 128, 256)
        self.table = torch.zeros(1, 1, dtype=torch.int32, device="npu")
        self.graph = torch.npu.NPUGraph()
        with torch.npu.graph(self.graph, auto_dispatch_capture=True):
            self.result = self.eager(10)

    def eager(self, length):
        return torch_npu.npu_fused_infer_attention_score(
            self.query,
            self.cache,
            self.cache,
            input_layout="TND",
            num_heads=2,
            scale=0.05,
            actual_seq_lengths=[1],
            actual_seq_lengths_kv=[length],
            block_table=self.table,
            block_size=128,
        )[0]

    def update(self, length):
        self.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [length]}])

    def attended(self, length, result):
        return torch.equal(result.cpu(), self.eager(length).cpu())


@with_graphs
def test_a_replay_waits_for_the_update_that_follows_it():
    attention, before = Attention(), simulator.counts_so_far()
    attention.update(50)
    attention.graph.replay()
    assert attention.attended(50, attention.result)
    attention.graph.replay()
    attention.update(99)
    assert attention.attended(99, attention.result)
    assert (simulator.counts_so_far() - before)[EARLY_UPDATES] == 1


@with_graphs
def test_an_update_that_does_not_wait_for_the_last_replay_is_refused():
    attention = Attention()
    attention.graph.replay()
    attention.update(50)
    attention.update(99)
    with pytest.raises(SimulatorError, match="overtakes an earlier replay"):
        attention.result.cpu()


@with_graphs
def test_an_update_that_waits_for_its_own_replay_is_refused_where_a_card_would_hang():
    attention = Attention()
    attention.graph.replay()
    attention.graph.graph_dispatch_mode.update_stream.wait_stream(torch.npu.current_stream())
    attention.update(50)
    with pytest.raises(SimulatorError, match="streams that wait for each other"):
        attention.result.cpu()


@with_graphs
def test_an_update_that_fails_does_not_leave_the_device_waiting(device, monkeypatch):
    decoder = Decoder()
    graphs = decoder.graphs(device)
    for length in (1, 2):
        graphs(*decoder.step(length))
    monkeypatch.setattr(torch.npu.NPUGraph, "update", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        graphs(*decoder.step(3))
    device.synchronize()


@with_graphs
def test_a_replay_without_an_update_is_refused_where_a_card_would_hang():
    attention = Attention()
    attention.graph.replay()
    with pytest.raises(SimulatorError, match="an external event that nothing records"):
        attention.result.cpu()


@with_graphs
def test_each_step_takes_effect_once(device):
    counting.assert_each_step_counts_once(device.new_graph, "npu")
    counting.assert_each_step_counts_once_when_refused(device.new_graph, counting.refuse, "npu")


@not_310p
def test_blocking_launches_switch_graphs_off(device, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    with pytest.raises(CannotCapture, match="ASCEND_LAUNCH_BLOCKING=1"):
        device.new_graph()
