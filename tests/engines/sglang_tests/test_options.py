"""Options and checkpoints that are refused, tried on the real argument parser, and the defaults chosen."""

import json
import shutil

import pytest

from tests.engines.harness.models import checkpoint
from tests.engines.harness.running.processes import EngineError

pytestmark = pytest.mark.vendor("cpu")

_WORDS = {"disaggregation_mode": "prefill", "kv_cache_dtype": "fp8_e4m3", "moe_runner_backend": "triton"}


def resolve(scheduler, model, arguments):
    from sglang.srt.server_args import ServerArgs

    ServerArgs(model_path=model, **arguments).resolve_once()


def refuse_every_option(scheduler):
    from sglang.srt.server_args import ServerArgs

    from dlpatch import DlpatchError
    from dlpatch.engines.sglang.support import REFUSED_OPTIONS

    model = scheduler.model_config.model_path
    defaults = ServerArgs(model_path=model)
    for feature, names in REFUSED_OPTIONS.items():
        for name in filter(lambda name: hasattr(defaults, name), names):
            value = _WORDS.get(name, {bool: True, int: 2}.get(type(getattr(defaults, name)), "other"))
            with pytest.raises(DlpatchError, match=f"{feature}.*--{name.replace('_', '-')}"):
                resolve(scheduler, model, {name: value})


def test_every_refused_option_is_named(bench):
    bench(refuse_every_option)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "--device cuda in SGLang: on cpu the choices are cpu"),
        ({"sampling_backend": "flashinfer"}, "--sampling-backend flashinfer"),
        ({"grammar_backend": "outlines"}, "--grammar-backend outlines"),
        ({"tp_size": 4096}, "--tp-size 4096"),
        ({"quantization": "fp8"}, "an op for fp8 linear"),
    ],
    ids=str,
)
def test_a_value_outside_the_choices_is_refused(bench, arguments, message):
    with pytest.raises(EngineError, match=message):
        bench(resolve, checkpoint("llama"), arguments)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("fp8", {}, "an op for fp8 linear"),
        ("qwen2_vl", {}, "an op for a vision or audio encoder"),
        (
            "deepseek_v3",
            {"index_topk": 64, "index_head_dim": 128, "index_n_heads": 4},
            "an op for sparse attention",
        ),
        ("llama", {"attention_chunk_size": 64}, "an op for chunked local attention"),
    ],
)
def test_a_model_is_refused_by_the_op_that_it_needs(bench, tmp_path, family, changes, message):
    model = shutil.copytree(checkpoint(family), tmp_path / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    with pytest.raises(EngineError, match=message):
        bench(resolve, str(model), {})


def read_quantisation(scheduler, name, settings):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization import get_quantization_config

    config = get_quantization_config(name).from_config(settings)
    config.get_quant_method(FusedMoE.__new__(FusedMoE), "model.layers.0.mlp.experts")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"bits": 8}, "8-bit AWQ linear"),
        ("awq", {"bits": 4, "group_size": 128}, "quantised experts"),
        ("modelslim", {"model.layers.0.mlp.up_proj.weight": "W4A8"}, "W4A8 linear"),
        ("compressed-tensors", {"kv_cache_scheme": {"num_bits": 8}}, "a quantised KV cache"),
    ],
)
def test_a_quantisation_is_refused_by_the_op_that_it_needs(bench, name, settings, message):
    with pytest.raises(EngineError, match=f"it needs an op for {message}"):
        bench(read_quantisation, name, settings)


def waits_when_idle(scheduler):
    from unittest import mock

    from tests.engines.sglang_tests.bench import drain

    drain(scheduler)
    with mock.patch.object(scheduler.idle_sleeper, "poller") as poller:
        scheduler.on_idle()
    poller.poll.assert_called_once()


def test_an_idle_scheduler_waits_on_its_socket(bench):
    bench(waits_when_idle)
