"""LoRA in experts and in latent attention. The reference is a checkpoint with the adapter merged in."""

import re

import numpy as np
import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.models.weights import Weights
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.own_runner import in_engine
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.34")]
EXPERTS, ATTENTION = ("gate_proj", "up_proj", "down_proj"), ("o_proj", "kv_b_proj")


def adapter_and_merged(family, rank, modules):
    config, weights = QUANTISED[family].dequantised() if family in QUANTISED else ARCHITECTURES[family]()
    factors, merged = Weights(), dict(weights)
    for name in filter(re.compile(rf".*\.({'|'.join(modules)})\.weight").fullmatch, weights):
        (outputs, inputs), stem = weights[name].shape, f"base_model.model.{name.removesuffix('.weight')}"
        factors.linear(f"{stem}.lora_A", rank, inputs)
        factors.random(f"{stem}.lora_B.weight", outputs, rank, deviation=0.2 / rank**0.5)
        down, up = (factors[f"{stem}.lora_{side}.weight"].astype(np.float32) for side in "AB")
        merged[name] = weights[name] + 2 * up @ down
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(modules)}
    files = {"adapter_config.json": settings}
    adapter = custom_checkpoint("adapter", config, factors, files, weights_file="adapter_model.safetensors")
    return adapter, custom_checkpoint("merged", config, merged)


def answer_with(engine, pairs):
    prompts = [random_prompt(5 + 13 * index, "mixtures") for index in range(len(pairs))]
    requests = [Request(prompt, Sampling(8, logprobs=3)) for prompt in prompts]
    answers = engine.run(in_engine.generate, requests, [adapter for adapter, _ in pairs])
    for (_, model), prompt, answer in zip(pairs, prompts, answers, strict=True):
        compare.assert_greedy(model, prompt, answer, engine.dtype)


@pytest.mark.parametrize(
    ("family", "ranks", "arguments"),
    [
        ("qwen3_moe", 1, {}),
        pytest.param("deepseek_v3", 1, {}, marks=since("0.35")),
        pytest.param("deepseek_v3", 2, {}, marks=since("0.35")),
        ("qwen3_moe", 2, {"enable_expert_parallel": True}),
    ],
    ids=["experts", "latent", "tensor parallel", "expert parallel"],
)
def test_adapters_of_experts_and_of_attention_share_a_batch_with_plain_requests(
    target, family, ranks, arguments
):
    of_attention, of_experts, of_both = (
        adapter_and_merged(family, rank, modules)
        for rank, modules in ((8, ATTENTION), (16, EXPERTS), (8, EXPERTS + ATTENTION))
    )
    arguments = {"enable_lora": True, "max_loras": 2, **arguments}
    with target.offline(small(target, family, ranks=ranks, engine_arguments=arguments)) as engine:
        plain = None, engine.model
        answer_with(engine, [of_attention, plain])
        assert "experts" not in engine.observed.fallbacks()
        # The graph for two is captured by now, and three adapters take turns in two slots.
        answer_with(engine, [plain, of_experts])
        answer_with(engine, [of_both, of_experts, plain, of_attention])
        # vLLM's loader for DeepSeek does not find the layers that LoRA has wrapped.
        if family == "qwen3_moe":
            engine.run(in_engine.rpc, "reload_weights")
        answer_with(engine, [of_attention, of_both])
        fallbacks = engine.observed.fallbacks()
    assert "experts" in fallbacks
    assert GRAPH not in fallbacks or "collectives" in fallbacks[GRAPH]


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_of_quantised_experts_and_attention(target, ranks):
    of_attention, of_both = (adapter_and_merged("awq_moe", 8, it) for it in (ATTENTION, EXPERTS + ATTENTION))
    arguments = {"enable_lora": True, "max_loras": 2}
    options = situations.small_options(target, "awq_moe", "float16", ranks=ranks, engine_arguments=arguments)
    with target.offline(options) as engine:
        answer_with(engine, [of_attention, (None, engine.model), of_both])
        assert "one by one" in engine.observed.fallbacks()["quantised_experts"]
