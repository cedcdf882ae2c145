"""Recurrent and sparse models as they are published: quantised, and with a longer context."""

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
_W8A8 = {
    ".*in_proj_[ab]+": None,
    r".*(in_proj_z|self_attn\..*)": modelslim.W8A8,
    ".*": modelslim.W8A8_DYNAMIC,
}


def answers_and_ops(target, family, dtype, model):
    with target.offline(replace(situations.small_options(target, family, dtype), model=model)) as engine:
        return situations.answer(engine, PROMPTS, [16] * 3, logprobs=3), engine.observed.ops()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_a_quantised_hybrid(target, family):
    config, weights, files = read(family)
    recipe = DecoderRecipe(modelslim.ModelSlim(), lambda: (config, weights), _W8A8)
    quantised_config, tensors, own_files, *more = recipe("float16")
    model = custom_checkpoint("quantised hybrid", quantised_config, tensors, files | own_files, *more)
    answers, ops = answers_and_ops(target, family, "float16", model)
    assert {"w8a8_linear", "static_w8a8_linear", "gated_delta"} <= ops
    compare.assert_all_greedy(model, answers, "int8")


@pytest.mark.parametrize(
    ("recipe", "oracle"),
    [(sparse.MODELSLIM_C8, sparse.MODELSLIM), (sparse.FP8, sparse.FP8)],
    ids=["modelslim_with_cache_scales", "fp8"],
)
def test_a_quantised_sparse_model(target, recipe, oracle):
    # In 16 bits, the indexer would choose other positions than the oracle's.
    answers, ops = answers_and_ops(target, "deepseek_v32", "float32", custom_checkpoint("sparse", *recipe()))
    assert {"index_top_k", "sparse_latent_attention", "quantised_experts"} <= ops
    compare.assert_all_greedy(custom_checkpoint("sparse", *oracle()), answers, oracle.precision("float32"))


def test_a_context_beyond_the_published_top_k(target):
    sizes = {"max_position_embeddings": 4096, "index_topk": 2048, "index_n_heads": 16}
    model = tiny_checkpoint("GlmMoeDsaForCausalLM", **sizes).folder
    with target.offline(Options(model, "float32", chunk_tokens=1024)) as engine:
        answers = situations.answer(engine, [random_prompt(2500, "longer")], [6], logprobs=3)
    compare.assert_all_greedy(model, answers, "float32")
