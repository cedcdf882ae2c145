"""Recurrent and sparse models as they are published: quantised, and with their own sizes."""

from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import modelslim, sparse
from tests.engines.harness.protocol import Options
from tests.engines.harness.text import random_prompt
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.vllm_tests.recurrent.test_weights import DecoderRecipe, read

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]
PROMPTS = [random_prompt(length, "hybrid weights") for length in (7, 40, 150)]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_a_quantised_hybrid(target, family):
    config, weights, files = read(family)
    plan = {
        ".*in_proj_[ab]+": None,
        r".*(in_proj_z|self_attn\..*)": modelslim.W8A8,
        ".*": modelslim.W8A8_DYNAMIC,
    }
    recipe = DecoderRecipe(modelslim.ModelSlim(), lambda: (config, weights), plan)
    config, weights, own_files, *more = recipe("float16")
    model = custom_checkpoint("quantised hybrid", config, weights, files | own_files, *more)
    with target.offline(replace(situations.small_options(target, family, "float16"), model=model)) as engine:
        answers = situations.answer(engine, PROMPTS, [16] * 3, logprobs=3)
        assert {"w8a8_linear", "static_w8a8_linear", "gated_delta"} <= engine.observed.ops()
    compare.assert_all_greedy(model, answers, "int8")


@pytest.mark.parametrize(
    ("recipe", "oracle"),
    [(sparse.MODELSLIM_C8, sparse.MODELSLIM), (sparse.FP8, sparse.FP8)],
    ids=["modelslim_with_cache_scales", "fp8"],
)
def test_a_quantised_sparse_model(target, recipe, oracle):
    # In 16 bits, the indexer would choose other positions than the oracle's.
    options = situations.small_options(target, "deepseek_v32", "float32")
    with target.offline(replace(options, model=custom_checkpoint("sparse", *recipe()))) as engine:
        answers = situations.answer(engine, PROMPTS, [16] * 3, logprobs=3)
        assert {"index_top_k", "sparse_latent_attention", "quantised_experts"} <= engine.observed.ops()
    compare.assert_all_greedy(custom_checkpoint("sparse", *oracle()), answers, oracle.precision("float32"))


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [("GlmMoeDsaForCausalLM", {"index_topk": 2048, "index_n_heads": 16}), ("Qwen3NextForCausalLM", {})],
)
def test_a_longer_context_with_the_default_sizes(target, architecture, sizes):
    model = tiny_checkpoint(architecture, max_position_embeddings=4096, **sizes).folder
    with target.offline(Options(model, "float32", chunk_tokens=1024)) as engine:
        answers = situations.answer(engine, [random_prompt(2500, "longer")], [6], logprobs=3)
    compare.assert_all_greedy(model, answers, "float32")
