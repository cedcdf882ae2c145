"""Redirecting CUDA. torch's `meta` device stands for the vendor's."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.shared.cuda import CudaMeansDevice, TorchView
from dlpatch.errors import UnsupportedError
from dlpatch.vendors.traits import Capabilities
from tests.vendors.stand_ins.runtime import Event, Runtime, Stream


class Device:
    torch_device = torch.device("meta")
    is_host = False

    def __init__(self):
        self.calls = []

    def bind(self, index):
        self.calls.append(index)

    def synchronize(self):
        self.calls.append("synchronize")


@pytest.fixture
def context():
    return SimpleNamespace(device=Device(), capabilities=Capabilities())


def test_each_way_of_naming_cuda_means_the_device(context):
    host = torch.ones(2)
    with CudaMeansDevice(context):
        made = [torch.ones(2, device="cuda"), torch.ones(2, device=torch.device("cuda:1"))]
        moved = [host.cuda(), host.to("cuda:0", torch.float16), host.to(device="cuda")]
        others = [torch.ones(2), torch.ones(2, device="cpu"), host.to(torch.float16)]
    assert all(tensor.is_meta for tensor in made + moved) and moved[1].dtype == torch.float16
    assert all(tensor.is_cpu for tensor in others)


def test_other_threads_and_later_code_are_left_alone(context):
    def is_redirected():
        try:
            return torch.ones(2, device="cuda").is_meta
        except (AssertionError, RuntimeError):  # There is no CUDA.
            return False

    with ThreadPoolExecutor(1) as thread, CudaMeansDevice(context):
        assert is_redirected() and not thread.submit(is_redirected).result()
    assert not is_redirected()


def test_a_device_with_streams_gives_its_own(context):
    context.device.api, context.capabilities = Runtime("Graph"), Capabilities(streams=True)
    cuda = TorchView(context).cuda
    stream, event = cuda.Stream(), cuda.Event(blocking=True)
    assert (type(stream), type(event)) == (Stream, Event) and cuda.Event | None
    with cuda.stream(stream):
        assert cuda.current_stream() is stream is not cuda.default_stream()


def test_without_streams_only_the_host_waits_for_the_device(context):
    cuda = TorchView(context).cuda
    stream, event = cuda.Stream(), cuda.Event(blocking=True)
    with cuda.stream(stream):
        event.record()
        cuda.current_stream().wait_event(event)
    assert event.query() and context.device.calls == []
    event.synchronize()
    cuda.set_device(3)
    assert context.device.calls == ["synchronize", 3] and cuda.current_device().type == "meta"


def test_the_view_follows_torch_and_refuses_the_rest_of_cuda(context, monkeypatch):
    view = TorchView(context)
    assert view.Tensor is torch.Tensor and view.zeros is torch.zeros
    monkeypatch.setattr(torch, "zeros", torch.ones)
    assert view.zeros is torch.ones
    with pytest.raises(UnsupportedError, match=r"torch\.cuda\.CUDAGraph"):
        view.cuda.CUDAGraph()
