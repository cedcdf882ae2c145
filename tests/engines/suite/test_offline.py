"""The offline API: greedy tokens in every situation for every text model, and each sampling option."""

from typing import NamedTuple

import pytest

from dlpatch.engines.shared.features import DENSE, LATENT, MIXTURES, SAMPLING
from tests.engines.harness import text
from tests.engines.harness.checks import compare, fused_ops, sampling, situations


class Start(NamedTuple):
    family: str
    dtype: str | None = None  # None: the most exact that the device has
    eager: bool = False

    def __str__(self):
        return "-".join(filter(None, [self.family, self.dtype, "eager" if self.eager else None]))


MAIN = Start("llama")
EAGER = Start("llama", eager=True)
SMOLLM2 = Start("smollm2")
LATENT_MIXTURE = Start("deepseek_v3")
TINY = [Start(family) for family in [*DENSE, *MIXTURES, *LATENT]]
ROUNDED = [
    Start("llama", "bfloat16"),
    Start("llama", "float16"),
    Start("qwen3_moe", "bfloat16"),
    Start("deepseek_v3", "bfloat16"),
]
ALL = [*TINY, EAGER, SMOLLM2, *ROUNDED]
SMOKE = {MAIN: pytest.mark.smoke, Start("qwen3_moe"): pytest.mark.smoke_moe}


def on(starts, short=(MAIN,), smoke=False):
    """Runs a test on each start. Those that are not `short` are left to `make matrix`."""

    def marks(start):
        chosen = [] if start in short else [pytest.mark.long]
        if smoke and start in SMOKE:
            chosen.append(SMOKE[start])
        return chosen

    return pytest.mark.parametrize("start", [pytest.param(s, marks=marks(s), id=str(s)) for s in starts])


@pytest.fixture
def engine(target, start):
    dtype = start.dtype or target.dtypes[0]
    options = situations.small_options(target, start.family, dtype, eager=start.eager)
    return target.shared(target.offline, options)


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


@pytest.mark.vendor("maca", "camb")
@on([MAIN, Start("qwen3_moe")], smoke=True)
def test_the_vendors_kernels_serve_every_op_and_decode_is_captured(target, engine):
    situations.generate(engine, [text.random_prompt(20, "served")], [6])
    assert engine.observed.fallbacks() == {}
    assert {op["module"].rpartition(".")[0] for op in engine.observed.read("ops")} == {
        f"dlpatch.vendors.{target.vendor}.kernels"
    }
    assert engine.observed.read("replays")


@pytest.mark.vendor("ascend")
@pytest.mark.simulator
@on([MAIN, EAGER, Start("qwen3"), Start("qwen3_moe"), LATENT_MIXTURE, ROUNDED[0]], smoke=True)
def test_fused_ops_do_the_work_and_decode_never_synchronises(target, engine, start):
    situations.generate(engine, [text.random_prompt(20, "fused")], [6])
    fused_ops.assert_fused(target, engine, engine.observed.ops())
    if start.family in DENSE or not fused_ops.is_310p(target):
        fused_ops.assert_decode_never_synchronised(engine)
    fused_ops.assert_graphs_as_asked(target, engine)


@pytest.mark.vendor("ascend")
@pytest.mark.simulator
@on([SMOLLM2], short=[SMOLLM2])
def test_heads_outside_the_limits_take_a_named_fallback(target, engine):
    situations.generate(engine, [text.random_prompt(9, "fallback")], [16])
    if not fused_ops.is_310p(target):
        assert "64" in engine.observed.fallbacks()["paged_attention"]
        assert "paged_attention runs the reference" in engine.child.output()
    fused_ops.assert_fused(target, engine, {"rms_norm", "add_rms_norm"})
