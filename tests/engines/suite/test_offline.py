"""The offline API: greedy tokens in every situation for every text model, and each sampling option."""

import pytest

from dlpatch.engines.shared.features import DENSE, LATENT, SAMPLING
from tests.engines.harness import text
from tests.engines.harness.checks import compare, sampling, situations
from tests.engines.harness.starts import ALL, EAGER, LATENT_MIXTURE, MAIN, ROUNDED, SMOLLM2, TINY, Start, on


@on([*TINY, EAGER, *ROUNDED], smoke=True)
def test_alone(engine):
    situations.alone(engine)


@on([SMOLLM2], short=[SMOLLM2])
def test_a_real_model_answers_questions(engine):
    questions = ["What is the capital of France?", "Count from one to ten.", "Write a line about the sea."]
    prompts = [text.chat_prompt(engine.model, [{"role": "user", "content": q}]) for q in questions]
    situations.generate(engine, prompts[:1], [12])
    situations.generate(engine, prompts, [12, 8, 10])


@on(ALL, short=[MAIN, LATENT_MIXTURE], smoke=True)
def test_batched(engine):
    situations.batched(engine)


@pytest.mark.needs("prefix_caching")
@on(ALL, short=[MAIN, LATENT_MIXTURE], smoke=True)
def test_prefix_caching(engine):
    situations.prefix_caching(engine)


@pytest.mark.needs("chunked_prefill")
@on(ALL, short=[MAIN, LATENT_MIXTURE], smoke=True)
def test_chunked_prefill(engine):
    situations.chunked_prefill(engine)


@pytest.mark.needs("prefix_caching")
@on([*TINY, SMOLLM2])
def test_eviction(engine, start):
    # Only the blocks that a sliding window reaches stay cached.
    situations.eviction(engine, kept_by_a_prompt=48 if start.family == "mistral" else 256)


@pytest.mark.needs("preemption")
@on([*TINY, SMOLLM2])
def test_preemption(engine, start):
    # A sliding window frees blocks as it goes, so it takes more sequences to fill the cache.
    situations.preemption(engine, sequences=16 if start.family == "mistral" else None)


@pytest.mark.needs("prefix_caching")
@on([*TINY, EAGER])
def test_cached_prefills_among_other_sequences(engine):
    situations.cached_prefills_in_a_crowd(engine)


@on([*TINY, *ROUNDED])
def test_logprobs_show_no_error_in_the_attention_scale(engine):
    prompts = [text.random_prompt(length, "scale") for length in (30, 45, 60, 75)]
    answers = situations.answer(engine, prompts, [32] * 4, logprobs=3)
    compare.assert_all_greedy(engine.model, answers, engine.dtype)
    compare.assert_attention_scale(engine.model, answers)


@on(TINY, short=[MAIN, LATENT_MIXTURE], smoke=True)
def test_the_model_runs_on_the_op_contracts(engine, start):
    situations.generate(engine, [text.random_prompt(9, "ops")], [2])
    expected = {"linear", "rms_norm", "add_rms_norm"}
    if start.family in LATENT:
        expected |= {"latent_cache_write", "latent_attention"}
        assert "cache_write" not in engine.observed.ops(), "the cache holds expanded heads"
    else:
        expected |= {"rotary", "cache_write", "paged_attention"}
    expected |= {"gated_activation"} if start.family in DENSE else {"moe_routing", "experts"}
    if start.family in engine.driver.routed_by_the_model:
        expected.remove("moe_routing")
    assert expected <= engine.observed.ops()


@on([MAIN])
@pytest.mark.parametrize("option", SAMPLING)
def test_sampling(engine, option):
    sampling.check(engine, option)


@pytest.mark.stand_ins
@on([MAIN, Start("qwen3_moe")], smoke=True)
def test_a_vendor_with_kernels_serves_every_op_and_decode_is_captured(target, engine):
    situations.generate(engine, [text.random_prompt(20, "served")], [6])
    # The references of sampling serve well on a device whose library has no op for it.
    sampling_ops = {"top_k_top_p", "draw"}
    built = [op for op in engine.observed.read("ops") if op["name"] not in sampling_ops]
    packages = {op["module"].rpartition(".")[0] for op in built}
    if target.has_kernels:
        assert packages == {f"dlpatch.vendors.{target.vendor}.kernels"}
        assert engine.observed.fallbacks().keys() <= sampling_ops and engine.observed.read("replays")
    else:
        assert packages and all(name.startswith("dlpatch.kernels.ops") for name in packages)
        assert "decode_graph" in engine.observed.fallbacks()
