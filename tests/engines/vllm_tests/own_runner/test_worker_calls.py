"""What RL frameworks ask of a worker, and adapters of the output head and of quantised layers."""

from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.protocol import Request, Sampling, is_before
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.in_engine import error_of
from tests.engines.vllm_tests.own_runner import in_engine, models
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small

pytestmark = [pytest.mark.long, since("0.34")]
EXTENSION = {"worker_extension_cls": f"{__package__}.in_engine.Extension"}
PROMPTS = [random_prompt(length, "calls") for length in (7, 40)]


def test_an_extension_updates_weights_in_place_and_the_shards_are_saved(target, tmp_path):
    with target.offline(small(target, "qwen3", engine_arguments=EXTENSION, prefix_caching=False)) as engine:
        situations.batched(engine)
        engine.model = models.predictable()
        engine.run(in_engine.rpc, "load_from", {"folder": engine.model})
        situations.batched(engine)
        engine.run(in_engine.rpc, "save_sharded_state", {"path": str(tmp_path)})
        assert "Checkpoints of a worker's process" in engine.run(
            error_of, in_engine.rpc, "checkpoint_prepare"
        )
        assert "Weight transfer" in engine.run(error_of, in_engine.rpc, "start_weight_update")
    source, (shard,) = load_file(Path(engine.model, "model.safetensors")), tmp_path.glob("*.safetensors")
    saved, names = (
        load_file(shard),
        [name for name in source if name.endswith(("o_proj.weight", "norm.weight"))],
    )
    assert names and all((saved[name] == source[name]).all() for name in names)


@pytest.mark.parametrize("family", ["modelslim_moe", "modelslim_mixed", "awq_deepseek"])
def test_packed_weights_follow_a_reload(target, family, tmp_path):
    config, weights, *files = QUANTISED[family]()
    halved = {name: x / 2 if name.endswith(("weight_scale", "scales")) else x for name, x in weights.items()}
    options = situations.small_options(
        target, family, "float16", engine_arguments={"enable_sleep_mode": True}
    )
    with target.offline(
        replace(options, model=custom_checkpoint("halved", config, halved, *files))
    ) as engine:
        situations.answer(engine, PROMPTS, [8, 8])
        engine.run(in_engine.method, "sleep", 2)
        engine.run(in_engine.method, "wake_up")
        engine.run(in_engine.rpc, "reload_weights", {"weights_path": checkpoint(family)})
        answers = situations.answer(engine, PROMPTS, [8, 8], 3)
        error = engine.run(error_of, in_engine.rpc, "save_sharded_state", {"path": str(tmp_path)})
    compare.assert_all_greedy(checkpoint(family), answers, QUANTISED[family].precision("float16"))
    assert "saving the shards of a quantised model" in error and not any(tmp_path.iterdir())


@since("0.36")
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_transfer_engine_updates_the_weights_and_the_graphs_follow(target, family):
    config, weights = ARCHITECTURES[family]()
    negated = {
        name: -x if name.endswith(("up_proj.weight", "kv_b_proj.weight")) else x
        for name, x in weights.items()
    }
    arguments = {"weight_transfer_config": {"backend": "inproc"}}
    options = small(target, family, engine_arguments=arguments, environment=IN_PROCESS, prefix_caching=False)
    with target.offline(options) as engine:
        situations.batched(engine)
        engine.model = custom_checkpoint("negated", config, negated)
        engine.run(in_engine.transfer, engine.model)
        situations.batched(engine)


def test_an_adapter_of_the_head(target):
    # Later releases refuse that themselves.
    scores_prompts = is_before("vllm", "0.35")
    modules = ("q_proj", "lm_head")
    arguments = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "lm_head"]}
    with target.offline(small(target, "qwen3", engine_arguments=arguments)) as engine:
        adapters = [None, models.adapter(engine.model, 8, modules)]
        requests = [
            Request(prompt, Sampling(6, logprobs=3, prompt_logprobs=1 if scores_prompts else None))
            for prompt in PROMPTS
        ]
        answers, dtype = engine.run(in_engine.generate, requests, adapters), engine.dtype
    for adapter, prompt, answer in zip(adapters, PROMPTS, answers, strict=True):
        compare.assert_greedy(adapter or engine.model, prompt, answer, dtype)
        if not scores_prompts:
            continue
        rows = reference.logprobs(adapter or engine.model, prompt[:1], prompt[1:])
        errors = [
            given - row[token]
            for given, row, token in zip(answer.prompt_logprobs, rows, prompt[1:], strict=True)
        ]
        compare.assert_close(engine.model, errors, dtype)
