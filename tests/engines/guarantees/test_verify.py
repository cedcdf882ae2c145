"""`dlpatch verify --engine E --model M` as a user runs it: on right models, and with planted faults."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.engines.harness.checks import reference
from tests.engines.harness.models import SMOLLM2, architectures, checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.models.quantised.int8_cache import INT8_CACHES
from tests.engines.harness.protocol import Options
from tests.engines.harness.running.processes import Remote, python_path
from tests.engines.harness.text import random_prompt
from tests.public.test_interface import MODEL_RECORD, missing
from tests.vendors.example import announce_vendor

pytestmark = pytest.mark.long
on_host = pytest.mark.on_host

RECIPES = QUANTISED | {f"int8_cache_{name}": recipe for name, recipe in INT8_CACHES.items()}
SITUATIONS = ["short prompt", "long prompt", "batch", "cached prefix", "decode graphs"]
EAGER = {"lmdeploy": "--eager-mode", "vllm": "--enforce-eager", "sglang": "--disable-decode-cuda-graph"}
RANKS = {"lmdeploy": "--tp", "vllm": "--tensor-parallel-size", "sglang": "--tp-size"}
REFUSED = {"lmdeploy": "--quant-policy 4"} | dict.fromkeys(["vllm", "sglang"], "--kv-cache-dtype fp8_e5m2")
OVERRIDES = {"lmdeploy": "--hf-overrides", "vllm": "--hf-overrides", "sglang": "--json-model-override-args"}


@pytest.fixture
def verify(target):
    """Runs the command, checks its exit code, and returns the process."""
    target.release()

    def run(model, *arguments, code=0, fault=None, vendor=target.vendor, **variables):
        simulator = target.simulator_options
        command = [
            "dlpatch",
            "verify",
            "--vendor",
            vendor,
            *simulator,
            "--engine",
            target.engine,
            "--model",
            model,
        ]
        if fault:
            variables |= {"DLPATCH_PACKS": f"{__package__}.planted.{fault}", "PLANTED_ENGINE": target.engine}
        environment = target.environment(**target.driver.environment(Options(model)), **variables)
        done = subprocess.run(
            [sys.executable, "-m", *command, *arguments], env=environment, capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        assert done.returncode == code
        return done

    return run


def record_of(done):
    record = json.loads(done.stdout)
    assert not missing(MODEL_RECORD, record)
    assert record["passed"] == (done.returncode == 0)
    return record


def happened(record):
    return [situation["name"] for situation in record["situations"] if situation["happened"]]


def least_exact(target):
    return target.dtypes[-1]


def test_a_right_model_passes_in_every_situation(verify, target):
    done = verify(checkpoint("llama"), "--json", "--", "--dtype", least_exact(target))
    record = record_of(done)
    assert record["dtype"] == least_exact(target)
    assert happened(record) == SITUATIONS[: 5 if target.capabilities["graphs"] else 4]
    assert record["attention_scale"]["limit"] < 0.015
    assert (record["first_difference"], record["logs"], record["notes"]) == (None, None, [])
    assert all(f"] {name}: " in done.stderr for name in SITUATIONS)


def test_an_attention_scale_off_by_two_percent_is_wrong(verify, target):
    options = "--json", "--", "--dtype", least_exact(target)
    record = record_of(verify(checkpoint("llama"), *options, code=1, fault="attention_scale"))
    assert not record["attention_scale"]["passed"]
    assert record["attention_scale"]["error"] == pytest.approx(0.02, abs=0.005)
    assert record["first_difference"]["layer"] == 0


def test_the_layer_that_a_users_pack_spoils_is_named_in_a_cut_model(verify):
    config = architectures.base_config("Qwen3ForCausalLM", "qwen3", head_dim=128, num_hidden_layers=6)
    model = custom_checkpoint("deeper", *architectures.dense(config, head_norms=True))
    before = {path: path.read_bytes() for path in Path(model).iterdir()}
    text = verify(model, "--layers", "4", code=1, fault="later_layer").stdout
    assert "(4 of 6 layers, float16)" in text and "with the packs acme" in text
    assert "The first layer that differs is model.layers.2:" in text
    assert "No kernel differs" in text and text.endswith("WRONG\n")
    assert {path: path.read_bytes() for path in Path(model).iterdir()} == before


@on_host
def test_a_wrong_kernel_is_named_and_its_call_is_kept(verify, tmp_path):
    """The vendor has no graphs and one kernel, which drops the bias that only Qwen2's attention has."""
    announce_vendor(tmp_path, "faulty", "tests.kernels.faulty_vendor")
    options = "--json", "--", "--dtype", "float32"
    record = record_of(
        verify(checkpoint("qwen2"), *options, code=1, vendor="faulty", PYTHONPATH=python_path(tmp_path))
    )
    difference = record["first_difference"]
    assert (difference["layer"], difference["op"]) == (0, "linear")
    assert "layers.0.self_attn" in difference["op_module"] and Path(difference["saved_call"]).is_file()
    assert record["situations"][-1]["detail"] == "this device has no graphs"
    assert {"op": "paged_attention", "reason": "vendor faulty has no kernel for it"} in record["fallbacks"]


@on_host
def test_a_fault_of_the_graphs_alone_is_told_apart(verify):
    difference = record_of(verify(checkpoint("qwen3"), "--json", code=1, fault="stale_graph"))[
        "first_difference"
    ]
    assert difference["layer"] is None and "decode graphs" in difference["detail"]


@on_host
def test_engine_options_reach_the_engine_and_config_overrides_reach_both_sides(verify, target):
    engine = target.engine
    options = (
        EAGER[engine],
        RANKS[engine],
        "2",
        OVERRIDES[engine],
        '{"rms_norm_eps": 0.1}',
        "--dtype",
        "float32",
    )
    record = record_of(verify(checkpoint("qwen3"), "--json", "--", *options))
    assert happened(record) == SITUATIONS[:4]
    assert "as the engine's options ask" in record["situations"][-1]["detail"]


@pytest.mark.parametrize("name", ["deepseek_v2", "qwen3_moe", "mistral", "qwen2_5_vl"])
@on_host
def test_experts_windows_and_vision_models_pass(verify, target, name):
    if target.driver.gap(name):
        assert "does not support" in verify(checkpoint(name), code=2).stderr
        return
    record = record_of(verify(checkpoint(name), "--json", "--", "--dtype", "bfloat16"))
    # lmdeploy switches prefix caching off for the vision models that have its older preprocessor.
    if (target.engine, name) != ("lmdeploy", "qwen2_5_vl"):
        assert ("cached prefix" in happened(record)) == (not target.driver.gap("prefix_caching", name))


@pytest.fixture(scope="module")
def reference_side():
    switches = dict.fromkeys(["TORCH_DEVICE_BACKEND_AUTOLOAD", "USE_HUB_KERNELS"], "0")
    environment = os.environ | switches | {"PYTHONPATH": python_path(), "OMP_NUM_THREADS": "1"}
    process = Remote([sys.executable, "-m", "tests.verify.logits"], environment, is_engine=False)
    yield process
    process.close()


@pytest.mark.parametrize("name", RECIPES)
@on_host
def test_the_reference_does_a_checkpoints_own_arithmetic(reference_side, name):
    recipe = RECIPES[name]
    model = custom_checkpoint(name, *recipe())
    latent = recipe.scheme_of("model.layers.0.self_attn.kv_b_proj")
    if latent and latent.rounds_inputs and "kv_lora_rank" in Path(model, "config.json").read_text():
        # The oracle would round this layer's inputs, which no engine has.
        model = custom_checkpoint(name, *replace(recipe, plan={".*kv_b_proj": None} | recipe.plan)())
    prompts = [random_prompt(3, index) for index in range(8)]
    logits, unrounded = reference_side.call("of", model, prompts)
    expected = np.concatenate([reference.logits(model, prompt, [0]) for prompt in prompts])
    errors = np.abs(logits - expected).max(axis=1)
    # The oracle has float64, so in some prompts it rounds an input the other way.
    assert np.count_nonzero(errors < 1e-3) >= 3 and errors.max() < 1 and not unrounded


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("modelslim_old", 1),
        ("modelslim_deepseek", 2),
        ("modelslim_moe", 2),
        ("gptq_v2", 2),
        ("int8_cache_by_channel", 2),
    ],
)
@on_host
def test_a_quantised_model_passes_or_is_refused(verify, target, name, layers):
    model = custom_checkpoint(name, *RECIPES[name]())
    if any(map(target.driver.gap, RECIPES[name].needs)):
        assert not verify(model, code=2).stdout
        return
    record = record_of(verify(model, "--json", "--layers", str(layers)))
    assert record["quantisation"] == RECIPES[name].format.key


@pytest.mark.needs("modelslim")
@on_host
def test_a_wrong_quantised_kernel_is_named(verify, tmp_path):
    announce_vendor(tmp_path, "faulty", f"{__package__}.planted.int8_vendor")
    options = "--json", "--", "--dtype", "float32"
    done = verify(
        checkpoint("modelslim"), *options, code=1, vendor="faulty", PYTHONPATH=python_path(tmp_path)
    )
    difference = record_of(done)["first_difference"]
    assert (difference["layer"], difference["op"]) == (0, "w8a8_linear")


@pytest.mark.engine("vllm")
@on_host
def test_a_trained_model_passes_by_its_name_on_the_hub(verify):
    checkpoint("smollm2")
    record = record_of(verify(SMOLLM2, "--json"))
    assert (record["dtype"], record["layers"], happened(record)) == ("bfloat16", 30, SITUATIONS)
    assert record["attention_scale"]["limit"] < 0.015


@pytest.mark.parametrize(
    ("name", "options", "fault", "cause"),
    [
        ("llama", ["--no-such-option"], None, "unrecognized arguments: --no-such-option"),
        ("llama", None, None, "does not support"),
        ("llama", [], "crash", "Tried to allocate 2.00 GiB"),
    ],
    ids=["option", "refusal", "crash"],
)
@on_host
def test_what_cannot_run_exits_with_its_cause(verify, target, name, options, fault, cause):
    options = REFUSED[target.engine].split() if options is None else options
    done = verify(checkpoint(name), "--json", "--", *options, code=2, fault=fault)
    assert cause in done.stderr.partition("dlpatch: error: ")[2]
    assert not done.stdout and "Traceback" not in done.stderr
    assert ("--layers" in done.stderr) == (fault == "crash")
