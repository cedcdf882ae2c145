"""Decode context parallelism: each rank holds a part of every sequence, and no answer changes."""

from dataclasses import replace

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.models.drafters import hybrid_mtp, mtp, separate
from tests.engines.harness.models.quantised import sparse
from tests.engines.harness.protocol import Options, Request
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.attention import test_int8_sparse as int8
from tests.engines.vllm_tests.attention.test_sparse import REUSING, assert_answers
from tests.engines.vllm_tests.deployments.test_parallelisms import (
    ONE_FRONT_END,
    REPLICAS,
    assert_right_under_uneven_load,
)
from tests.engines.vllm_tests.own_runner import models, test_mtp
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.36")]

HYBRID = "Qwen3_5ForConditionalGeneration"
SHARDED = {"decode_context_parallel_size": 2, "disable_log_stats": False}


def one_key_head(context_weight=1.0, **fields):
    """Qwen3 with a key head that both ranks compute."""
    config = architectures.base_config("Qwen3ForCausalLM", "qwen3", head_dim=128, num_key_value_heads=1)
    config, weights = architectures.dense(config | fields, head_norms=True)
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = architectures.to_16_bits(weights[name] * context_weight)
    return custom_checkpoint("one_key_head", config, weights)


def sharded(target, model, **arguments):
    """Each rank has room for 384 tokens, which is less than the context."""
    options = small(target, "qwen3", ranks=2, cache_tokens=384, engine_arguments=SHARDED | arguments)
    return replace(options, model=model)


def assert_every_situation(target, engine, op):
    # The second rank holds nothing of the first sequence, at least in its first step.
    situations.batched(engine)
    shared = random_prompt(290, "prefix")
    situations.generate(engine, [shared + random_prompt(9, "first")], [4])
    later = [shared + random_prompt(length, "later") for length in (20, 3)]
    steps = situations.generate(engine, [random_prompt(5, "beside"), *later], [12] * 3)
    assert sum(part.cached >= 256 for part in prefills(steps)) >= 2, steps
    assert sum(part.new for part in prefills(steps)) < 250, steps
    situations.generate(engine, [random_prompt(500, "end")], [12])
    situations.generate(engine, [random_prompt(240, index) for index in range(3)], [30] * 3)
    assert engine.run(in_engine.counters)["vllm:num_preemptions"]
    assert op in engine.observed.ops()
    if target.simulate and target.decodes_in_graphs:
        assert not {GRAPH, op} & set(engine.observed.fallbacks()) and engine.observed.read("graph_steps")


def test_grouped_heads(target):
    with target.offline(sharded(target, one_key_head(), async_scheduling=True)) as engine:
        assert_every_situation(target, engine, "shard_attention")


def test_latent_attention_with_mtp_in_runs_of_a_block(target):
    with_layer, plain = mtp.deepseek()
    arguments = test_mtp.arguments() | {"dcp_kv_cache_interleave_size": target.smallest_block}
    with target.offline(sharded(target, with_layer, **arguments)) as engine:
        engine.model = plain
        assert_every_situation(target, engine, "shard_latent_attention")
        test_mtp.assert_some_drafts_were_accepted(engine)


@pytest.mark.parametrize("method", ["eagle3", "draft_model"])
def test_drafters(target, method):
    """EAGLE-3's ranks have a key head each, so its cache stays whole. It guesses right only from that."""
    if method == "eagle3":
        config, weights = separate.damped(0.08)
        for name in [name for name in weights if name.endswith(("k_proj.weight", "v_proj.weight"))]:
            weights[name] = weights[name][: separate.HEAD]
        model = custom_checkpoint("one_key_head", config | {"num_key_value_heads": 1}, weights)
        drafts = models.speculation(method, 2, draft_decode_context_parallel_size=1)
    else:
        model = one_key_head(0.08)
        drafts = {"method": method, "num_speculative_tokens": 2, "model": one_key_head(0.04)}
    options = sharded(target, model, speculative_config=drafts, cp_kv_cache_interleave_size=4)
    with target.offline(options) as engine:
        situations.generate(engine, [random_prompt(length, "drafts") for length in (1, 20, 200)], [40] * 3)
        counters = engine.run(in_engine.counters)
    by_depth = counters["vllm:spec_decode_num_accepted_tokens_per_pos"]
    assert min(by_depth) > 0.25 * counters["vllm:spec_decode_num_drafts"]


def with_one_key_head(name):
    text = tiny_checkpoint(name).config["text_config"] | {"num_key_value_heads": 1}
    return tiny_checkpoint(name, text_config=text)


@pytest.mark.on_host
def test_drafts_and_prefix_hits_beside_recurrent_layers(target, tmp_path, monkeypatch):
    monkeypatch.setattr(hybrid_mtp, "tiny_checkpoint", with_one_key_head)
    plain, drafting = hybrid_mtp.checkpoints(HYBRID, tmp_path)
    options = sharded(target, drafting, **pairs.TEXT_ONLY["vllm"], **test_mtp.arguments())
    with target.offline(replace(options, cache_tokens=4096)) as engine:
        engine.model = plain.folder
        situations.long_prefix(engine)
        assert engine.run(in_engine.counters)["vllm:spec_decode_num_accepted_tokens"]


@pytest.mark.on_host
def test_two_stages_fit_the_context_to_the_caches_of_both_ranks(target):
    options = sharded(target, checkpoint("deepseek_v3"), pipeline_parallel_size=2)
    with target.offline(replace(options, max_length=None, cache_tokens=128)) as engine:
        assert "The context is lowered from 2048 tokens to 256" in engine.child.output()
        situations.generate(engine, [random_prompt(250, "stages"), random_prompt(1, "stages")], [6, 6])


def test_recurrent_layers_beside_attention(target):
    model = with_one_key_head(HYBRID).folder
    options = replace(sharded(target, model, **pairs.TEXT_ONLY["vllm"]), cache_tokens=1536)
    with target.offline(options) as engine:
        situations.batched(engine)
        situations.long_prefix(engine)


@pytest.mark.on_host
def test_sparse_attention(target):
    model = tiny_checkpoint("GlmMoeDsaForCausalLM", **REUSING)
    arguments = SHARDED | {"cp_kv_cache_interleave_size": 4}
    options = Options(model.folder, "float32", ranks=2, engine_arguments=arguments, **pairs.SIZES)
    prompts = [*pairs.PROMPTS, random_prompt(1, "short")]
    with target.offline(options) as engine:
        answers = engine.generate([Request(prompt, pairs.SAMPLING) for prompt in prompts])
        assert "shard_sparse_attention" in engine.observed.ops()
    assert_answers(model, prompts, answers)


def test_sparse_attention_over_int8_caches_with_mtp_and_experts(target):
    arguments = int8.INDEX | int8.LATENT | int8.MTP | SHARDED
    arguments["cp_kv_cache_interleave_size"] = target.smallest_block
    recipe, dtype = sparse.GLM5_W8A16C8, target.dtypes[0]
    options = int8.options_for(target, recipe, dtype, arguments, ranks=2, expert_parallel=True)
    with target.offline(options) as engine:
        answers = int8.answers_of(engine, [*int8.PROMPTS, random_prompt(280, "shards")])
        answers += int8.answers_of(engine, [random_prompt(280, "shards") + random_prompt(9, "hit")])
        assert engine.run(in_engine.counters)["vllm:spec_decode_num_accepted_tokens"] > 10
        assert "shard_int8_sparse_attention" in engine.observed.ops()
        if target.simulate:
            assert GRAPH not in engine.observed.fallbacks() and engine.observed.read("graph_steps")
    if dtype == "float32":
        assert int8.follows(int8.oracle(recipe), answers)
    compare.assert_all_greedy(int8.oracle(recipe), answers, "float16" if dtype == "float32" else "int8")


@pytest.mark.on_host
def test_replicas_of_which_one_is_idle(target):
    flags = [*REPLICAS, *ONE_FRONT_END, "--decode-context-parallel-size", "2"]
    options = small(target, "deepseek_v3", ranks=2, expert_parallel=True, server_arguments=flags)
    with target.serve(options) as server:
        assert_right_under_uneven_load(server, server.dtype)


@pytest.mark.on_host
def test_two_groups_with_a_key_head_each_and_ngrams(target):
    options = sharded(target, models.predictable(), speculative_config=models.speculation("ngram", 2))
    with target.offline(replace(options, ranks=4)) as engine:
        situations.generate(engine, [random_prompt(length, "groups") for length in (1, 20, 200)], [30] * 3)


@pytest.mark.on_host
@pytest.mark.parametrize(
    ("fields", "arguments", "refusal"),
    [
        ({}, {"cp_kv_cache_interleave_size": 5}, "with runs of 5 tokens in blocks of 16"),
        (
            {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 0},
            {},
            "with a sliding window",
        ),
    ],
    ids=["interleave", "window"],
)
def test_refusals(target, fields, arguments, refusal):
    options = sharded(target, one_key_head(**fields), **arguments)
    with pytest.raises(EngineError, match=f"context parallelism {refusal}"), target.offline(options):
        pass
