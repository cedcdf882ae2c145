"""MTP beside recurrent layers. The module is made of the model's own layers, and guesses from one token."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import Checkpoint, has_towers, tiny_checkpoint
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest]

# What a layer adds to the residual. Turned down, the next token depends mostly on the last one.
ADDED = re.compile(r"(o_proj|out_proj|down_proj)(\.weight)?$")
PROMPTS = [random_prompt(length, "hybrid drafts") for length in (1, 20, 150)]


def copied(weights, part, place):
    """Returns the tensors of the first layer that has `part`, under the name `place`."""
    layer = next(re.match(r".*?layers\.\d+\.", name)[0] for name in weights if part in name)
    return {name.replace(layer, f"{place}."): x for name, x in weights.items() if name.startswith(layer)}


def module(weights, hidden):
    import torch

    keep_embedding = torch.eye(hidden, 2 * hidden)
    if "backbone.norm_f.weight" in weights:
        own = {"0.enorm": torch.ones(hidden), "0.hnorm": torch.ones(hidden), "0.eh_proj": keep_embedding}
        own["1.final_layernorm"] = weights["backbone.norm_f.weight"]
        layers = copied(weights, ".q_proj.", "mtp.layers.0") | copied(weights, ".experts.", "mtp.layers.1")
        return layers | {f"mtp.layers.{name}.weight": x for name, x in own.items()}
    # Qwen's norms hold their distance from one.
    own = {"pre_fc_norm_embedding": torch.zeros(hidden), "pre_fc_norm_hidden": torch.zeros(hidden)}
    final = next(x for name, x in weights.items() if name.endswith("model.norm.weight"))
    own |= {"fc": keep_embedding, "norm": final}
    return copied(weights, ".self_attn.", "mtp.layers.0") | {
        f"mtp.{name}.weight": x for name, x in own.items()
    }


def checkpoints(architecture, folder):
    """Returns the model for transformers, and the same with its module."""
    from safetensors.torch import load_file, save_file

    source = tiny_checkpoint(architecture)
    weights, config = load_file(Path(source.folder, "model.safetensors")), source.config
    weights = {name: x * 0.004 if ADDED.search(name) else x for name, x in weights.items()}
    plain, drafting = (shutil.copytree(source.folder, folder / name) for name in ("a", "b"))
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    text = config.get("text_config", config)
    weights |= {name: x.clone() for name, x in module(weights, text["hidden_size"]).items()}
    save_file(weights, drafting / "model.safetensors", {"format": "pt"})
    text |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    (drafting / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(plain), source.model_class), str(drafting)


@pytest.mark.dtype("float32")
@pytest.mark.parametrize(
    ("architecture", "drafts", "caches"),
    [
        ("Qwen3NextForCausalLM", 2, False),
        ("Qwen3_5ForConditionalGeneration", 3, True),
        ("Qwen3_5MoeForConditionalGeneration", 1, False),
        ("NemotronHForCausalLM", 3, True),
    ],
)
def test_accepted_and_rejected_drafts_leave_the_models_own_answers(
    target, tmp_path, architecture, drafts, caches
):
    plain, drafting = checkpoints(architecture, tmp_path)
    arguments = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": drafts},
        "disable_log_stats": False,
    }
    arguments |= pairs.TEXT_ONLY["vllm"] if has_towers(plain.config) else {}
    sizes = pairs.SIZES | {"cache_tokens": 4096, "prefix_caching": caches}
    options = Options(drafting, "float32", engine_arguments=arguments, environment=IN_PROCESS, **sizes)
    with target.offline(options) as engine:
        answers = engine.generate([Request(prompt, Sampling(40, logprobs=3)) for prompt in PROMPTS])
        counters = engine.run(in_engine.counters)
    for prompt, (answer,) in zip(PROMPTS, answers, strict=True):
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_best(plain.folder, compare.shortfall(expected, answer.tokens), "float32")
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.1 * drafted < accepted < drafted


@pytest.mark.on_host
def test_nemotrons_drafter_keeps_the_checkpoints_dtype_without(target, tmp_path):
    _, drafting = checkpoints("NemotronHForCausalLM", tmp_path)
    arguments = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    environment = IN_PROCESS | {"DLPATCH_DISABLE": "vllm.nemotron_drafter_dtype"}
    options = Options(drafting, "float32", engine_arguments=arguments, environment=environment, **pairs.SIZES)
    with pytest.raises(EngineError, match="must be float32, not bfloat16"), target.offline(options):
        pass
