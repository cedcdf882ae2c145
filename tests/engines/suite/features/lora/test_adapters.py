"""LoRA: requests with different adapters, and with none, share their steps."""

from copy import copy

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, reference, waits
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.text import random_prompt
from tests.engines.suite.features.lora.adapters import (
    ATTENTION,
    MLP,
    VOCABULARY,
    adapter,
    answer_with,
    options,
    spelling,
)

pytestmark = pytest.mark.needs("lora")


def three(family):
    """They differ in rank, and the last two leave out parts of fused layers, or whole layers."""
    return [
        adapter(family, 16, ATTENTION + MLP),
        adapter(family, 8, ("q_proj", "v_proj")),
        adapter(family, 4, (r"1\.self_attn\.k_proj", "up_proj")),
    ]


def test_a_mixed_batch_runs_in_graphs_and_keeps_its_prefixes_apart(target):
    first, second, third = adapters = three("llama")
    with target.offline(options(target, "llama", adapters)) as engine:
        steps = answer_with(target, engine, [first, None, second, third], tokens=12)
        assert max(map(len, steps)) >= 3
        answer_with(target, engine, [None, third, first])
        shared = random_prompt(150, "shared")
        for each, is_cached in ((first, False), (None, False), (second, False), (first, True)):
            steps = answer_with(target, engine, [each], [shared], tokens=2)
            assert (sum(part.new for part in prefills(steps)) < len(shared) - 100) == is_cached
        assert "lora" in engine.observed.ops()
        assert not target.decodes_in_graphs or GRAPH not in engine.observed.fallbacks()
        if target.simulate:
            requests = [Request(shared[:9], Sampling(waits.TOKENS))] * 2
            waits.assert_one_wait_a_step(
                engine.observed, lambda: engine.run(spelling(target).generate, requests, [first, None])
            )


@pytest.mark.long
@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("awq", 1), ("awq", 2)])
def test_several_ranks_and_quantised_weights(target, family, ranks):
    adapters = three(family)
    dtype = "float16" if family == "awq" else None
    with target.offline(options(target, family, adapters, dtype, ranks=ranks)) as engine:
        answer_with(target, engine, [*adapters, None])


@pytest.mark.long
@pytest.mark.engine("sglang", "lmdeploy")
def test_the_scales_and_ranks_that_peft_gives_single_layers(target):
    patterns = {"rank_pattern": {"v_proj": 12, "down_proj": 4}, "alpha_pattern": {"o_proj": 3}}
    adapters = [adapter("qwen3", 8, ATTENTION + MLP, **it) for it in (patterns, {"use_rslora": True})]
    with target.offline(options(target, "qwen3", adapters)) as engine:
        answer_with(target, engine, adapters)


@pytest.mark.long
@pytest.mark.engine("sglang")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_embedding_and_the_head(target, ranks):
    adapters = [
        adapter("qwen3", 8, VOCABULARY, saves_embeddings=True),
        None,
        adapter("qwen3", 4, ("lm_head",)),
    ]
    # A prompt's logprobs then take several passes through the head.
    environment = {"SGLANG_ENABLE_LOGPROB_CHUNK": "1", "SGLANG_LOGPROB_CHUNK_SIZE": "24"}
    start = options(target, "qwen3", adapters[::2], ranks=ranks, environment=environment)
    with target.offline(start) as engine:
        answer_with(target, engine, adapters)
        prompts = [random_prompt(length, "scored") for length in (9, 20, 31)]
        requests = [Request(prompt, Sampling(1, prompt_logprobs=1)) for prompt in prompts]
        answers = engine.run(spelling(target).generate, requests, adapters)
        for each, prompt, answer in zip(adapters, prompts, answers, strict=True):
            model = each.merged if each else engine.model
            rows = reference.logprobs(model, prompt[:1], prompt[1:])
            pairs = zip(answer.prompt_logprobs, rows, prompt[1:], strict=True)
            compare.assert_close(
                model, [abs(given - row[token]) for given, row, token in pairs], engine.dtype
            )


@pytest.mark.long
def test_the_server_chooses_the_adapter_by_the_models_name(target):
    adapters, prompt = three("llama")[:2], random_prompt(20, "served")
    with target.serve(options(target, "llama", adapters)) as server:
        for each in (*adapters, None):
            named = copy(server)
            if each:
                named.name = spelling(target).served_name(server, each)
            for endpoint in map(named.endpoint, ("chat", "completions")):
                (answer,) = endpoint.complete(prompt, Sampling(8))
                model = each.merged if each else server.model
                compare.assert_greedy(model, endpoint.prompt(prompt), answer, server.dtype)
