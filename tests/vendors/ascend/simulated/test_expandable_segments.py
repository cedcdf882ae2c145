"""torch_npu's allocator grows and shrinks its segments on the simulator, within the device's memory."""

import pytest
import torch

MIB = 2**20


@pytest.fixture(autouse=True)
def expandable():
    torch.npu.empty_cache()
    torch.npu.memory._set_allocator_settings("expandable_segments:True")
    yield
    torch.npu.empty_cache()
    torch.npu.memory._set_allocator_settings("expandable_segments:False")


def test_a_segment_takes_memory_as_it_grows_and_gives_it_back():
    free = torch.npu.mem_get_info()[0]
    kept = torch.empty(300 * MIB // 4, device="npu")
    assert any(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
    assert 300 * MIB <= free - torch.npu.mem_get_info()[0] <= 340 * MIB
    assert kept[-4:].cpu().isnan().all(), "what was never written spoils a result"
    kept[:: 5 * MIB] = 2
    assert kept[:: 5 * MIB].cpu().eq(2).all()
    del kept
    torch.npu.empty_cache()
    assert free - torch.npu.mem_get_info()[0] <= 2 * MIB


def test_more_than_the_device_has_is_out_of_memory():
    free = torch.npu.mem_get_info()[0]
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(free + 64 * MIB, dtype=torch.uint8, device="npu")
    assert torch.npu.mem_get_info()[0] >= free
