"""The graphs of the devices that follow CUDA's conventions, on the stand-in for their runtimes."""

import pytest
import torch

from dlpatch.vendors.shared.cuda_like import GraphDevice
from tests.kernels import counting
from tests.vendors.stand_ins.runtime import Runtime, kernel


@pytest.fixture(params=[torch.inference_mode, torch.no_grad])
def new_graph(request):
    device = GraphDevice("cpu", graph_class="CUDAGraph")
    device.api = Runtime("CUDAGraph")
    with request.param():
        yield device.new_graph


def test_the_stand_in_writes_at_a_replay_and_not_at_the_capture(new_graph):
    @kernel
    def store(cache, values):
        cache[torch.tensor([1]).sub_(1)] = values

    graph, cache, x = new_graph(), torch.zeros(2), torch.ones(1)
    graph.capture(lambda: store(cache, x.add_(1) * 2), None)
    assert (cache.tolist(), x.tolist()) == ([0, 0], [1])
    graph.replay(None)
    assert (cache.tolist(), x.tolist()) == ([4, 0], [2])


@pytest.mark.parametrize("moment", ["begin", "end"])
def test_a_capture_that_fails_gives_the_stream_back_and_says_why(new_graph, moment):
    api = new_graph.__self__.api
    api.capture_fails, stream = moment, api.current_stream()
    results, _, reasons = counting.count_steps(new_graph)
    assert (results, reasons) == ([1, 2, 3, 4, 5], [f"the capture cannot {moment}"])
    assert api.current_stream() is stream


def test_each_step_takes_effect_once(new_graph):
    counting.assert_each_step_counts_once(new_graph)


@pytest.mark.parametrize("interrupt", [counting.refuse, counting.read_on_the_host])
def test_each_step_takes_effect_once_when_capture_is_refused_half_way(new_graph, interrupt):
    counting.assert_each_step_counts_once_when_refused(new_graph, interrupt)
