"""Vendors that an engine does not know, or knows only through another plugin."""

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


@pytest.mark.on_host
@pytest.mark.engine("lmdeploy")
def test_the_example_vendor_runs_lmdeploy(target, tmp_path, monkeypatch):
    run_on_the_example_vendor(target.engine, tmp_path, monkeypatch)


@pytest.mark.long
@pytest.mark.on_host
@pytest.mark.engine("vllm", "sglang")
def test_the_example_vendor_runs_the_engines_that_start_slowly(target, tmp_path, monkeypatch):
    run_on_the_example_vendor(target.engine, tmp_path, monkeypatch)


@pytest.mark.long
@pytest.mark.smoke_moe
@pytest.mark.stand_ins
@pytest.mark.engine("lmdeploy")
def test_lmdeploy_takes_the_vendor_as_its_device_type(target):
    arguments = {"device_type": target.vendor}
    options = situations.small_options(target, "mixtral", target.dtypes[0], engine_arguments=arguments)
    with target.offline(options) as engine:
        situations.batched(engine)
