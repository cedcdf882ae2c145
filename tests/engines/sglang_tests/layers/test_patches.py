"""The patches for recurrent models whose need the survey's checkpoints cannot show."""

import json
import shutil
from dataclasses import replace

import psutil
import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Options
from tests.engines.harness.running.processes import TIMEOUT, EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.rig.patch_list import without
from tests.engines.survey.models import tiny_checkpoint
from tests.support.processes import python

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]


def test_the_first_mamba_is_not_imported_without_absent_convolutions(target):
    script = "import dlpatch, sglang.srt.layers.attention.mamba.mamba1"
    python("-c", script, timeout=TIMEOUT, **target.environment())
    done = python(
        "-c", script, code=1, timeout=TIMEOUT, **target.environment(**without("absent_convolutions"))
    )
    assert "causal_conv1d_fn" in done.stderr


def resident_bytes(engine):
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


@pytest.mark.parametrize(("patch", "mode"), [("own_states", "null"), ("own_states_on_decode_node", "decode")])
def test_the_states_take_their_memory_twice_without_own_states(target, patch, mode):
    # A slot is three layers of 32 x 128 x 128 floats, which is 6 MiB.
    model = tiny_checkpoint("Qwen3_5ForCausalLM", linear_num_key_heads=2, linear_num_value_heads=32).folder
    options = Options(
        model, "float32", engine_arguments={"max_mamba_cache_size": 64, "disaggregation_mode": mode}
    )
    with target.offline(options) as engine:
        once = engine.run(resident_bytes)
    with target.offline(replace(options, environment=without(patch))) as engine:
        assert engine.run(resident_bytes) > once + 300 * 2**20


def test_kimi_linear_as_transformers_saves_it(target, tmp_path):
    from safetensors.torch import load_file, save_file

    published = situations.small_options(target, "kimi_linear", "float32")
    folder = shutil.copytree(published.model, tmp_path / "saved")
    config = json.loads((folder / "config.json").read_text())
    for key in ("linear_attn_config", "mla_use_nope", "first_k_dense_replace"):
        config.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors").items()
    renamed = {name.replace("layers.0.mlp.", "layers.0.block_sparse_moe."): x.clone() for name, x in weights}
    save_file(renamed, folder / "model.safetensors")

    saved = replace(published, model=str(folder))
    with target.offline(saved) as engine:
        answers = situations.answer(engine, [random_prompt(20, "saved")], [6], logprobs=3)
    compare.assert_all_greedy(published.model, answers, "float32")
    for patch in ("kimi_linear_config", "kimi_linear_dense_names"):
        with pytest.raises(EngineError), target.offline(replace(saved, environment=without(patch))):
            pass
