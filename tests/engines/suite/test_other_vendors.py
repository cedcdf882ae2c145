"""What is particular to MetaX, Cambricon and the example vendor."""

import subprocess
import sys

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.observations import mixed
from tests.engines.harness.running.processes import python_path
from tests.engines.harness.target import Target
from tests.vendors.example import install_example


def run_on_the_example_vendor(engine_name, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path(install_example(folder)))
    target = Target(engine_name, "acme")
    with target.offline(situations.small_options(target, "llama", "float32")) as engine:
        situations.batched(engine)
        assert not mixed(situations.cached_prefills_in_a_crowd(engine))
        ops = engine.observed.read("ops")
        assert {op["name"] for op in ops if op["module"] == "acme_vendor.kernels"} == {
            "rms_norm",
            "gated_activation",
        }
        assert "has no kernel" in engine.observed.fallbacks()["paged_attention"]


@pytest.mark.vendor("cpu")
@pytest.mark.engine("lmdeploy")
def test_the_example_vendor_runs_lmdeploy(target, tmp_path, monkeypatch):
    run_on_the_example_vendor(target.engine, tmp_path, monkeypatch)


@pytest.mark.long
@pytest.mark.vendor("cpu")
@pytest.mark.engine("vllm", "sglang")
def test_the_example_vendor_runs_the_engines_that_start_slowly(target, tmp_path, monkeypatch):
    run_on_the_example_vendor(target.engine, tmp_path, monkeypatch)


@pytest.mark.long
@pytest.mark.smoke_moe
@pytest.mark.vendor("maca", "camb")
@pytest.mark.engine("lmdeploy")
def test_lmdeploy_takes_the_vendor_as_its_device_type(target):
    arguments = {"device_type": target.vendor}
    options = situations.small_options(target, "mixtral", target.dtypes[0], engine_arguments=arguments)
    with target.offline(options) as engine:
        situations.batched(engine)


@pytest.mark.long
@pytest.mark.smoke_moe
@pytest.mark.vendor("camb")
@pytest.mark.engine("sglang")
@pytest.mark.parametrize(("disabled", "expected"), [("", "False"), ("camb_sglang.no_mlu_backend", "True")])
def test_sglangs_own_mlu_backend_is_off(target, disabled, expected):
    script = "import dlpatch; from sglang.srt.layers import layernorm; print(layernorm._is_mlu)"
    environment = target.environment(DLPATCH_DISABLE=disabled)
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()[-1]
        == expected
    )
