"""Sparse attention in vLLM: drafters, quantised checkpoints, real sizes and several ranks."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import sparse
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.suite.quantised import PROMPTS
from tests.engines.survey import pairs
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]

REUSING = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
REUSING |= {"layer_types": ["indexed_attention"] * 4, "mlp_layer_types": ["dense", *["sparse"] * 3]}


def assert_answers(checkpoint, prompts, answers):
    for prompt, (answer,) in zip(prompts, answers, strict=True):
        expected = checkpoint.logprobs(prompt, answer.tokens)
        compare.assert_best(checkpoint.folder, compare.shortfall(expected, answer.tokens), "float32")
        compare.assert_close(checkpoint.folder, compare.logprob_errors(expected, answer), "float32")


@pytest.mark.parametrize(
    ("recipe", "oracle"),
    [(sparse.MODELSLIM_C8, sparse.MODELSLIM), (sparse.FP8, sparse.FP8)],
    ids=["modelslim_with_cache_scales", "fp8"],
)
def test_a_quantised_model_and_its_drafter(target, recipe, oracle):
    # In 16 bits, the indexer would choose other positions than the oracle's.
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "index_share_for_mtp_iteration": True}
    arguments = {"speculative_config": drafts, "disable_log_stats": False}
    model = custom_checkpoint("sparse", *recipe())
    options = Options(model, "float32", engine_arguments=arguments, environment=IN_PROCESS, **pairs.SIZES)
    with target.offline(options) as engine:
        answers = situations.answer(engine, PROMPTS, [24] * len(PROMPTS), logprobs=3)
        counters = engine.run(in_engine.counters)
        assert {"index_top_k", "sparse_latent_attention", "quantised_experts"} <= engine.observed.ops()
    compare.assert_all_greedy(custom_checkpoint("sparse", *oracle()), answers, oracle.precision("float32"))
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.1 * drafted < accepted < drafted


def test_the_published_top_k_in_a_longer_context(target):
    sizes = {"index_topk": 2048, "index_n_heads": 16, "max_position_embeddings": 4096}
    checkpoint, prompts = tiny_checkpoint("GlmMoeDsaForCausalLM", **sizes), [random_prompt(3000, "sparse")]
    options = Options(checkpoint.folder, "float32", chunk_tokens=1024, max_length=4096, cache_tokens=8192)
    with target.offline(replace(options, max_batch=2, environment=IN_PROCESS)) as engine:
        answers = engine.generate([Request(prompts[0], Sampling(6, logprobs=3))])
    assert_answers(checkpoint, prompts, answers)


@pytest.mark.parametrize(
    "changes",
    [{"environment": IN_PROCESS}, {"ranks": 2}, {"engine_arguments": {"pipeline_parallel_size": 2}}],
    ids=["one_rank", "two_ranks", "two_stages"],
)
def test_later_layers_reuse_indices(target, changes):
    checkpoint = tiny_checkpoint("GlmMoeDsaForCausalLM", **REUSING)
    with target.offline(Options(checkpoint.folder, "float32", **pairs.SIZES, **changes)) as engine:
        answers = engine.generate([Request(prompt, pairs.SAMPLING) for prompt in pairs.PROMPTS])
    assert_answers(checkpoint, pairs.PROMPTS, answers)


def test_a_stage_may_not_begin_without_an_indexer(target):
    checkpoint = tiny_checkpoint("GlmMoeDsaForCausalLM", **REUSING)
    split = {
        "engine_arguments": {"pipeline_parallel_size": 2},
        "environment": {"VLLM_PP_LAYER_PARTITION": "1,3"},
    }
    options = Options(checkpoint.folder, "float32", **pairs.SIZES, **split)
    with pytest.raises(EngineError, match="whose sparse indexer is in another"), target.offline(options):
        pass


def test_dots3_reads_its_published_config_and_refuses_to_draft(target, tmp_path):
    checkpoint = tiny_checkpoint("Dots3NoteForCausalLM")
    config, folder = checkpoint.config, shutil.copytree(checkpoint.folder, tmp_path / "published")
    angles, _ = config.pop("rope_parameters"), config.pop("per_layer_config")
    config |= {
        "model_type": "dots3_note",
        "layer_types": [kind.replace("indexed", "full") for kind in config["layer_types"]],
        "rope_theta": angles["indexed_attention"]["rope_theta"],
        "swa_rope_theta": angles["sliding_attention"]["rope_theta"],
        "sliding_window_size": config.pop("sliding_window"),
        **{f"{tower}_config": {"adapter_out_dim": config["hidden_size"]} for tower in ("vision", "audio")},
    }
    (folder / "config.json").write_text(json.dumps(config))
    options = Options(str(folder), "float32", environment=IN_PROCESS, **pairs.SIZES)
    with target.offline(options) as engine:
        answers = engine.generate([Request(prompt, pairs.SAMPLING) for prompt in pairs.PROMPTS])
    assert_answers(checkpoint, pairs.PROMPTS, answers)
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    refusal = pytest.raises(EngineError, match=r"does not support the MTP layer of dots3\.note")
    with refusal, target.offline(replace(options, engine_arguments=drafts)):
        pass
