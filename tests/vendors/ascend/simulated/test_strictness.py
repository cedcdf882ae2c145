"""What the simulator refuses."""

import pytest
import torch
import torch_npu

from dlpatch.errors import SimulatorError, VendorError
from dlpatch.vendors.ascend import simulator, vendor

from .common import half, not_310p, only_310p, paged_attention


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + torch.ones(64), "a tensor on the host"),
        (lambda x: torch.cat([x, x.to("npu:1")]), "both npu:0 and npu:1"),
        (lambda x: torch_npu.npu_rms_norm(x, half(64, device="cpu")), "gamma on cpu"),
        (lambda x: torch_npu.npu_rms_norm(x, half(64, device="npu:1")), "gamma on npu:1"),
        (lambda x: x.exponential_(generator=torch.Generator()), "a generator on cpu"),
    ],
)
def test_a_tensor_on_the_wrong_device(call, message):
    with pytest.raises(SimulatorError, match=message):
        call(half(2, 64))


def test_an_op_without_a_model():
    with pytest.raises(RuntimeError, match=r"(?s)aclnn\w*Gelu.*an op that it has no model of"):
        torch_npu.npu_gelu(half(2, 64))


def test_torch_npu_itself_still_checks_the_call():
    with pytest.raises(RuntimeError, match="Unknown keyword argument 'eps'"):
        torch_npu.npu_rms_norm(half(2, 64), half(64), eps=1e-6)


@not_310p
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_size": 320, "dtype": torch.bfloat16}, r"head sizes of 64, .* query=bfloat16\[3, 4, 320\]"),
        ({"dtype": torch.float32}, "must all be float16 or all bfloat16"),
        ({"block_size": 24}, r"block_size must be 16 \* n"),
        ({"atten_mask": None}, "needs an atten_mask"),
        ({"actual_seq_lengths_kv": [200]}, "block_table is too narrow"),
        ({"antiquant_mode": 1}, "antiquant_mode, which it has no model of"),
    ],
)
def test_attention_outside_the_rules(change, message):
    assert paged_attention([3], [9]).isfinite().all()
    with pytest.raises(SimulatorError, match=message):
        paged_attention([3], [9], **change).cpu()


@not_310p
def test_a_mixed_batch_is_refused_on_request(monkeypatch):
    machine = simulator._machines[0]
    assert machine.refuses_mixed_batch == vendor.limits().cached_prefill_runs_alone
    monkeypatch.setattr(machine, "refuses_mixed_batch", True)
    for allowed in [([3], [9]), ([3, 4, 1], [3, 4, 7])]:
        assert paged_attention(*allowed).isfinite().all()
    with pytest.raises(SimulatorError, match="reads the cache must run alone"):
        paged_attention([3, 1], [9, 5]).cpu()


def test_a_slot_outside_the_cache():
    with pytest.raises(SimulatorError, match=r"indices must be in \[0, 8\)"):
        torch_npu.npu_scatter_nd_update_(half(8, 4), torch.tensor([[-1]]).npu(), half(1, 4)).cpu()


@only_310p
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paged_attention([1], [4]), "not built for 310P"),
        (lambda: torch.ones(2, dtype=torch.bfloat16).npu() * 2, "bfloat16, which 310P does not have"),
        (lambda: torch_npu.npu_rms_norm(half(2, 8), half(8))[0].cpu(), "at least 32 bytes"),
    ],
)
def test_what_310p_lacks(call, message):
    with pytest.raises(SimulatorError, match=message):
        call()


def test_more_memory_than_the_device_has(device):
    free, total = device.memory()
    held = torch.empty(total // 2, dtype=torch.uint8, device="npu")
    assert free - device.memory()[0] >= held.numel()
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(total * 3 // 4, dtype=torch.uint8, device="npu")
    del held
    device.empty_cache()
    assert device.memory()[0] >= free


def test_a_rank_without_a_device(device):
    with pytest.raises(VendorError, match="2 are visible"):
        device.bind(2, 3)
