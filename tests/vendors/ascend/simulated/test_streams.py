"""The simulator runs late. Each planted race gives wrong values, and is right once it has its wait."""

import threading

import pytest
import torch
import torch_npu

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend import simulator

from .common import SYNCS, half, with_graphs
from .decoding import Decoder

ONES, TWOS = [1.0] * 4, [2.0] * 4


def pinned(value):
    return torch.full((4,), value, pin_memory=True)


def settled(value):
    tensor = torch.full((4,), value, device="npu")
    torch.npu.synchronize()
    return tensor


def waits_of(action):
    before = simulator.counts_so_far()
    action()
    return simulator.counts_so_far() - before


@pytest.fixture(autouse=True)
def idle():
    torch.npu.synchronize()


@pytest.mark.parametrize(("waits", "expected"), [(False, TWOS), (True, ONES)])
def test_a_pinned_buffer_that_is_overwritten_before_its_copy(waits, expected):
    buffer = pinned(1.0)
    uploaded = buffer.to("npu", non_blocking=True)
    copied = torch.npu.current_stream().record_event()
    if waits:
        copied.synchronize()
    buffer.fill_(2)
    assert uploaded.tolist() == expected


def test_a_pinned_buffer_that_is_dropped_is_not_handed_out_before_its_copy():
    uploads = [pinned(float(value)).to("npu", non_blocking=True) for value in range(5)]
    assert [upload[0].item() for upload in uploads] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("waits", "expected"), [(False, ONES), (True, TWOS)])
def test_a_missing_wait_between_two_streams(waits, expected):
    values, producer = settled(1.0), torch.npu.Stream()
    with torch.npu.stream(producer):
        values.add_(1)
    if waits:
        torch.npu.current_stream().wait_stream(producer)
    assert values.clone().tolist() == expected


@pytest.mark.parametrize(("waits", "expected"), [(False, ONES), (True, TWOS)])
def test_a_result_that_is_read_too_early(waits, expected):
    result = pinned(1.0)
    result.copy_(settled(1.0) * 2, non_blocking=True)
    if waits:
        torch.npu.current_stream().synchronize()
    assert result.tolist() == expected


@pytest.mark.parametrize(("records", "expected"), [(False, TWOS), (True, ONES)])
def test_memory_that_is_reused_while_another_stream_needs_it(records, expected):
    uploader = torch.npu.Stream()
    with torch.npu.stream(uploader):
        first = settled(1.0)
    copy = first.clone()
    if records:
        first.record_stream(torch.npu.current_stream())
    del first
    with torch.npu.stream(uploader):
        torch.full((4,), 2.0, device="npu")
    uploader.synchronize()
    assert copy.tolist() == expected


def fused_op(x):
    torch_npu.npu_scatter_nd_update_(x[None], x.new_zeros(1, 1, dtype=torch.long), x.new_full((1, 4), 2))


def replay(x):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.add_(1)
    graph.replay()


@pytest.mark.parametrize(
    "launch",
    [
        lambda x: torch.add(x, 1, out=x),
        lambda x: x.copy_(x * 2),
        lambda x: x.copy_(pinned(2.0), non_blocking=True),
        fused_op,
        pytest.param(replay, marks=with_graphs),
    ],
)
def test_every_kind_of_work_waits_in_its_stream(launch):
    values = settled(1.0)
    launch(values)
    with torch.npu.stream(torch.npu.Stream()):
        assert values.tolist() == ONES
    assert values.tolist() == TWOS


def test_an_event_runs_only_the_work_before_it():
    values = settled(1.0)
    values.add_(1)
    event = torch.npu.current_stream().record_event()
    values.add_(1)
    assert not event.query()
    event.synchronize()
    assert event.query()
    with torch.npu.stream(torch.npu.Stream()):
        assert values.tolist() == TWOS


def test_a_loop_that_polls_ends_and_is_one_wait():
    def poll():
        while not event.query():
            pass

    result = (settled(1.0) * 2).to("cpu", non_blocking=True)
    event = torch.npu.current_stream().record_event()
    assert waits_of(poll)["waits"] == 1
    assert result.tolist() == TWOS


def test_threads_that_wait_at_once_run_each_task_once():
    total = settled(0.0)
    for _ in range(500):
        total.add_(1)
    event = torch.npu.current_stream().record_event()
    threads = [threading.Thread(target=event.synchronize) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.tolist() == [500] * 4


def test_a_task_keeps_the_state_of_its_launch():
    generator = torch.Generator("npu").manual_seed(1)
    first, thirds = torch.empty(4, device="npu").uniform_(generator=generator), settled(1).div(3)
    generator.manual_seed(1)
    second = torch.empty(4, device="npu").uniform_(generator=generator)
    torch.set_default_dtype(torch.float16)
    try:
        assert first.tolist() == second.tolist()
    finally:
        torch.set_default_dtype(torch.float32)
    assert thirds.cpu().equal(torch.ones(4) / 3)


def test_the_error_of_a_task_reaches_the_next_wait_once():
    settled(1.0)[torch.tensor([9]).npu()]
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.npu.synchronize()
    assert settled(2.0).tolist() == TWOS


@with_graphs
def test_streams_that_wait_for_each_other_are_refused():
    other, signal = torch.npu.Stream(), torch.npu.ExternalEvent()
    signal.wait()
    other.wait_stream(torch.npu.current_stream())
    signal.record(other)
    with pytest.raises(SimulatorError, match="wait for each other"):
        torch.ones(2, device="npu").cpu()


def test_the_kernels_of_a_decode_step_never_wait():
    decoder = Decoder()
    step = decoder.step(7)
    assert not waits_of(lambda: decoder(*step))
    counts = waits_of(torch.npu.synchronize)
    assert (counts["npu_rms_norm"], counts["npu_scatter_nd_update_"]) == (1, 2)


@pytest.mark.parametrize("name", SYNCS)
def test_each_wait_is_counted_with_its_place(name):
    x = half(2, 4) * 2
    counts = waits_of(lambda: SYNCS[name](x))
    assert counts["waits"] == sum(count for place, count in counts.items() if "common.py:" in place) >= 1
