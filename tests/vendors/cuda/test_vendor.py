"""The cuda vendor without a GPU. `make gpu` tests it on one."""

import json

import pytest
import torch

from dlpatch.vendors import foreign, registry
from tests.vendors.stand_ins import running


def test_a_gpu_is_left_to_the_engine_unless_the_vendor_is_named(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(foreign, "DEVICES", str(tmp_path))
    monkeypatch.setattr(foreign, "torch_build", lambda: "cuda")
    for variable in ("DLPATCH_VENDOR", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    assert registry.choose().name == "none"
    assert registry.choose(" CUDA").vendor.device_type == "cuda"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_what_is_missing():
    done = running.python("-m", "dlpatch", "verify", "--vendor", "cuda", code=2)
    assert "sees no cuda device. Install a CUDA build of torch" in done.stderr


@pytest.mark.slow
def test_every_op_runs_the_reference_on_the_stand_in():
    done = running.verify("cuda", "--op", "linear,paged_attention")
    assert running.served(done) == {"linear": 0, "paged_attention": 0}
    assert json.loads(done.stdout)["capabilities"]["triton"]


@pytest.mark.slow
def test_the_stand_ins_tensors_say_is_cuda_and_take_only_a_real_stream():
    script = (
        "import dlpatch.vendors.cuda, torch; x = torch.ones(1); assert x.is_cuda; x.record_stream(object())"
    )
    done = running.python("-c", script, path=[running.STAND_INS / "cuda"], code=1)
    assert "must be torch.Stream" in done.stderr
