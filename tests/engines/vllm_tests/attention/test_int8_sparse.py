"""Sparse attention over int8 caches, against a transformers model that rounds the same values."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised import sparse
from tests.engines.harness.models.quantised.rotated import rotate, with_rotation_files
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.attention.test_sparse import REUSING
from tests.engines.vllm_tests.disaggregation import nodes
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small
from tests.engines.vllm_tests.test_ranks import ask

pytestmark = [pytest.mark.long, pytest.mark.newest]

INDEX, LATENT = {"attention_config": {"indexer_kv_dtype": "int8"}}, {"kv_cache_dtype": "int8_per_token_head"}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "disable_log_stats": False}
OPS = {"round_rows", "byte_cache_write", "int8_index_top_k", "int8_sparse_latent_attention"}
PROMPTS = [random_prompt(length, "int8 sparse") for length in (1, 45, 150)]


def options_for(target, recipe, dtype, arguments, **changes):
    options = small(target, "llama", engine_arguments=arguments, **changes)
    return replace(options, model=custom_checkpoint("sparse", *recipe()), dtype=dtype)


def oracle(recipe, index=True, latent=True):
    return custom_checkpoint("sparse", *sparse.with_rounded_caches(recipe(), index, latent))


def answers_of(engine, prompts=PROMPTS):
    return situations.answer(engine, prompts, [16] * len(prompts), logprobs=3)


def follows(model, answers):
    """In float32, a value at a tie may round either way and move a few logprobs. Nine in ten must agree."""
    errors = sorted(
        abs(error)
        for prompt, answer in answers
        for error in compare.logprob_errors(reference.logprobs(model, prompt, answer.tokens), answer)
    )
    return errors[len(errors) * 9 // 10] < 5e-4


def assert_right(recipe, answers, dtype):
    if dtype == "float32":
        assert follows(oracle(recipe), answers)
    else:
        compare.assert_all_greedy(oracle(recipe), answers, dtype)


def with_wrong_scales(llm, factor):
    """Makes the reference's scales that much too large, from now on."""
    from dlpatch.kernels.ops.sparse import int8

    def rounded(self, x):
        values, scales = int8._rounded(x)
        return values, scales * factor

    int8.RoundRows.__call__ = rounded


def cache_of(llm):
    """Returns the tokens that the cache holds, and the bytes of each layer's for one token."""
    from dlpatch.engines.shared.layers.attention import token_bytes
    from dlpatch.engines.vllm.runner.caches import layers_with_cache

    config = llm.llm_engine.vllm_config
    sizes = [token_bytes(layer.dlpatch_cache_rows) for layer in layers_with_cache(config).values()]
    return config.cache_config.num_gpu_blocks * config.cache_config.block_size, sorted(sizes)


@pytest.mark.on_host
def test_answers_follow_the_rounding_with_drafts_chunks_and_prefix_hits(target):
    recipe = sparse.GLM5_W8A16C8
    options = options_for(target, recipe, "float32", INDEX | LATENT | MTP, environment=IN_PROCESS)
    with target.offline(options) as engine:
        answers = answers_of(engine)
        with engine.observed.watch() as steps:
            answers += answers_of(engine, [PROMPTS[-1] + random_prompt(9, "hit")])
        assert steps[0][0].cached and "has no effect" not in engine.child.output()
        assert engine.run(in_engine.counters)["vllm:spec_decode_num_accepted_tokens"] > 10
        # The checkpoint lets only one of the three indexers round.
        assert engine.run(cache_of)[1] == [130, 512, 512, 784, 784, 784]
        for arguments in INDEX, LATENT:
            with pytest.raises(EngineError, match=r"Only DeepSeek-V3\.2 and GLM-5 have it"):
                engine.run(in_engine.configure, checkpoint("deepseek_v3"), arguments)
        engine.run(with_wrong_scales, 1.01)
        wrong = answers_of(engine, [random_prompt(60, "wrong")])
    assert follows(oracle(recipe), answers) and not follows(oracle(recipe), wrong)
    assert not follows(oracle(recipe, index=False), answers)
    assert not follows(oracle(recipe, latent=False), answers)
    compare.assert_all_greedy(oracle(recipe), answers, "float16")


@pytest.mark.on_host
def test_every_indexer_rounds_where_the_checkpoint_singles_out_none(target):
    recipe = sparse.DEEPSEEK_W8A16
    with target.offline(options_for(target, recipe, "float32", INDEX, environment=IN_PROCESS)) as engine:
        answers = answers_of(engine)
        assert engine.run(cache_of)[1] == [130, 130, 2304, 2304]
    assert follows(oracle(recipe, latent=False), answers)
    assert not follows(oracle(recipe, index=False, latent=False), answers)


@pytest.mark.on_host
def test_a_float_checkpoint_whose_layers_share_indexers(target):
    model = tiny_checkpoint("GlmMoeDsaForCausalLM", **REUSING)
    with target.offline(
        Options(model.folder, "float32", engine_arguments=INDEX | LATENT, **pairs.SIZES)
    ) as engine:
        # While a token attends to all before it, rounding cannot change the choice.
        prompt = random_prompt(model.config["index_topk"] - 4, "shared")
        ((_, answer),) = situations.answer(engine, [prompt], [4], logprobs=3)
        assert engine.observed.ops() >= OPS and "index_top_k" not in engine.observed.ops()
    errors = compare.logprob_errors(model.logprobs(prompt, answer.tokens), answer)
    assert max(map(abs, errors)) > 1e-4
    compare.assert_close(model.folder, errors, "bfloat16")


@pytest.mark.parametrize(
    "parallel",
    [{}, {"ranks": 2, "expert_parallel": True}],
    ids=["one_rank", "two_ranks"],
)
def test_the_published_schemes_rotated_and_in_16_bits(target, parallel):
    recipe = sparse.GLM5_W4A8C8 if parallel else sparse.GLM5_W8A8C8
    recipe = replace(recipe, model=lambda: rotate(*sparse.glm5()))
    options = options_for(target, recipe, "float16", INDEX | LATENT | MTP, **parallel)
    model = with_rotation_files(options.model, sparse.glm5()[1]["model.norm.weight"])
    with target.offline(replace(options, model=model)) as engine:
        answers = answers_of(engine)
        assert engine.run(in_engine.counters)["vllm:spec_decode_num_accepted_tokens"] > 5
        assert engine.observed.ops() >= OPS
    compare.assert_all_greedy(oracle(recipe), answers, "int8")


@since("0.36")
def test_data_parallel_ranks_with_shared_out_experts(target):
    recipe, dtype = sparse.GLM5_W8A16C8, target.dtypes[0]
    drafts = json.dumps(MTP["speculative_config"])
    flags = ["--data-parallel-size", "2", "--enable-expert-parallel", "--speculative-config", drafts]
    flags += ["--kv-cache-dtype", "int8_per_token_head", "--attention-config", '{"indexer_kv_dtype": "int8"}']
    flags += ["--api-server-count", "1"]
    with target.serve(options_for(target, recipe, dtype, {}, server_arguments=flags)) as server:
        answers = [ask(server, 1, length=70, max_tokens=12)]
        with ThreadPoolExecutor(2) as pool:
            answers += pool.map(lambda rank: ask(server, rank, 40 + 100 * rank, 16), range(2))
        assert "`attention_config` has no effect" not in server.child.output()
    assert_right(recipe, answers, dtype)


@since("0.36")
def test_the_caches_move_only_between_nodes_that_round_alike(target):
    recipe, dtype = sparse.GLM5_W8A16C8, target.dtypes[0]

    def node(role, arguments):
        options = options_for(target, recipe, dtype, arguments, cache_tokens=4096)
        return target.offline(nodes.as_node(options, role))

    with node(nodes.PREFILL, INDEX | LATENT) as prefill:
        with node(nodes.DECODE, INDEX | LATENT) as decode:
            answers = nodes.through_both(prefill, decode, PROMPTS)
        with node(nodes.DECODE, LATENT) as other:
            offers = nodes.offers_of(prefill, PROMPTS[-1:])
            ((refused, _),) = other.run(nodes.in_engine, PROMPTS[-1:], offers, Sampling(8))
            assert refused.finish_reason == "error" and "indexer.k_cache" in other.child.output()
    assert_right(recipe, answers, dtype)
