"""A checkpoint's int8 cache needs no option, follows its arithmetic, and holds twice the tokens."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.engines.guarantees.machine.starts import GIB, pretending
from tests.engines.guarantees.test_cache_size import TOKEN_BYTES, hungry_architecture, lowered_contexts
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED, ModelSlim
from tests.engines.harness.models.quantised.int8_cache import INT8_CACHES, Int8Cache
from tests.engines.harness.protocol import Options, is_before
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.switching import TESTED
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.own_runner.in_engine import method

pytestmark = pytest.mark.needs("modelslim")

# A value near a tie is rounded the other way in 16 bits, so each dtype gets the next wider tolerance.
PRECISIONS = {"float16": "bfloat16", "bfloat16": "int8"}
vllm_only = pytest.mark.engine("vllm")
own_runner = pytest.mark.skipif(is_before("vllm", "0.34"), reason="It needs vLLM's own runner.")


def model_of(name, dtype="float16", **changes):
    return custom_checkpoint(name, *replace(INT8_CACHES[name], **changes)(dtype))


@contextmanager
def started(target, name, dtype="float16", **changes):
    options = situations.small_options(
        target, "deepseek_v3" if "latent" in name else "qwen3", dtype, **changes
    )
    with target.offline(replace(options, model=model_of(name, dtype))) as engine:
        engine.dtype = PRECISIONS[dtype]
        yield engine


def assert_int8(target, engine, name):
    """The int8 ops run on the vendor's kernels and in graphs, and the answers are not a 16-bit cache's."""
    answers = situations.answer(engine, [random_prompt(60, "int8")], [16], logprobs=3)
    ops = {"int8_cache_write", "int8_paged_attention"}
    ops = {"int8_latent_cache_write", "int8_latent_attention"} if "latent" in name else ops
    assert ops <= engine.observed.ops()
    assert any(op.endswith("cache_write") for op in engine.observed.ops() - ops) == ("one_layer" in name)
    if target.is_host or (target.simulate and target.limits["captures_graphs"]):
        fallbacks = engine.observed.fallbacks()
        assert not fallbacks.keys() & ops, fallbacks
        # A host's graph cannot hold a collective.
        if not (target.is_host and engine.options.ranks > 1):
            assert "decode_graph" not in fallbacks, fallbacks
            assert engine.observed.read("captures" if target.is_host else "replays")
    compare.assert_all_greedy(engine.model, answers, engine.dtype)
    if name != "latent_with_mtp":
        with pytest.raises(AssertionError):
            compare.assert_all_greedy(
                model_of(name, engine.options.dtype, format=ModelSlim()), answers, engine.dtype
            )


def cases(*names, short=None):
    """One vendor reads an int8 latent in graphs only in bfloat16."""

    def case(name, dtype):
        return pytest.param(
            name, dtype, marks=[pytest.mark.dtype(dtype), *[pytest.mark.long] * (name != short)]
        )

    chosen = [case(name, "bfloat16" if "latent" in name else "float16") for name in names]
    return pytest.mark.parametrize(("name", "dtype"), chosen)


@cases(
    "by_channel_in_one_layer", "by_channel_in_a_window", "by_head", "latent", short="by_channel_in_one_layer"
)
def test_answers_follow_the_checkpoints_arithmetic(target, name, dtype):
    with started(target, name, dtype) as engine:
        situations.batched(engine)
        assert_int8(target, engine, name)


@cases("by_channel", "latent_in_one_layer")
def test_chunks_prefix_hits_and_preemption_change_nothing(target, name, dtype):
    with started(target, name, dtype) as engine:
        situations.chunked_prefill(engine)
        situations.prefix_caching(engine)
        situations.cached_prefills_in_a_crowd(engine)
        situations.preemption(engine)
        assert_int8(target, engine, name)


@pytest.mark.needs("tensor_parallel")
@cases("by_channel", "by_channel_of_one_head", "by_head", "latent")
def test_two_ranks_split_or_share_the_scales(target, name, dtype):
    with started(target, name, dtype, ranks=2) as engine:
        assert_int8(target, engine, name)
        assert len(engine.observed.ranks()) == 2


@pytest.mark.long
@pytest.mark.on_host
def test_the_same_memory_holds_twice_the_tokens(target):
    def context_and_bytes(cache, **environment):
        recipe = replace(INT8_CACHES["by_channel"], format=cache, model=lambda: hungry_architecture(40960))
        environment |= pretending(GIB) | {"SUITE_LIST_TENSORS": "1"}
        with target.offline(
            Options(custom_checkpoint("hungry", *recipe()), chunk_tokens=256, environment=environment)
        ) as engine:
            situations.answer(engine, [random_prompt(12, "twice")], [2])
            ((_, context),) = lowered_contexts(engine)
            return context, sum({x["address"]: x["bytes"] for x in engine.observed.read("tensors")}.values())

    wide_context, wide_bytes = context_and_bytes(ModelSlim())
    context, held = context_and_bytes(Int8Cache())
    assert context / wide_context == pytest.approx(2, rel=0.03)
    assert held == pytest.approx(wide_bytes, rel=0.03) and held > context * TOKEN_BYTES / 2


TESTED.add("int8_cache")


@pytest.mark.long
@pytest.mark.on_host
@pytest.mark.engine("lmdeploy", "sglang")
def test_the_pool_is_as_wide_as_16_bits_without_its_patch(target):
    patch = "own_caches" if target.engine == "sglang" else "int8_cache"
    environment = {"DLPATCH_DISABLE": f"{target.engine}.{patch}", "SUITE_LIST_TENSORS": "1"}
    with started(target, "by_channel", cache_tokens=65536, environment=environment) as engine:
        situations.answer(engine, [random_prompt(12, "wide")], [2])
        held = sum({x["address"]: x["bytes"] for x in engine.observed.read("tensors")}.values())
    assert held > 65536 * 2 * 2 * 2 * 128 * 2


@pytest.mark.long
def test_scales_that_do_not_fit_the_model_stop_the_start(target):
    config, weights, *rest = INT8_CACHES["by_channel"]()
    name = "model.layers.1.self_attn.v_proj.kv_cache_scale"
    model = custom_checkpoint("short scales", config, weights | {name: weights[name][:128]}, *rest)
    options = replace(situations.small_options(target, "qwen3", "float16"), model=model)
    with pytest.raises(EngineError, match=rf"safetensors, {name} has 128 values"), target.offline(options):
        pass


@pytest.mark.long
@pytest.mark.needs("compressed_tensors")
def test_fp8_scales_have_no_effect_and_the_log_says_so(target):
    config, weights, *rest = QUANTISED["compressed_tensors_actorder"]()
    plain = custom_checkpoint("without scales", config, weights, *rest)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    config["quantization_config"]["kv_cache_scheme"] = scheme
    names = [f"model.layers.{layer}.self_attn.{part}_scale" for layer in range(2) for part in "kv"]
    weights |= dict.fromkeys(names, weights["model.norm.weight"][:1])
    options = situations.small_options(target, "qwen2", "float16")
    with target.offline(
        replace(options, model=custom_checkpoint("fp8 cache", config, weights, *rest))
    ) as engine:
        engine.model = plain
        situations.alone(engine)
        assert engine.child.output().count("scales for the KV cache have no effect") == 1


@pytest.mark.long
@pytest.mark.engine("lmdeploy", "sglang")
def test_an_option_may_ask_for_the_int8_cache_that_the_checkpoint_has(target):
    option = {"quant_policy": 8} if target.engine == "lmdeploy" else {"kv_cache_dtype": "int8"}
    with started(target, "by_channel", engine_arguments=option) as engine:
        assert_int8(target, engine, "by_channel")


@pytest.mark.long
@vllm_only
def test_a_16_bit_cache_that_the_user_names_is_honoured(target):
    with started(target, "by_channel", engine_arguments={"kv_cache_dtype": "float16"}) as engine:
        engine.model, engine.dtype = model_of("by_channel", format=ModelSlim()), "float16"
        situations.alone(engine)


@vllm_only
@own_runner
@cases("latent_with_mtp")
def test_mtp_and_sleep(target, name, dtype):
    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    arguments = {"speculative_config": speculation, "disable_log_stats": False, "enable_sleep_mode": True}
    with started(target, name, dtype, engine_arguments=arguments) as engine:
        situations.cached_prefills_in_a_crowd(engine)
        engine.run(method, "sleep", 1)
        engine.run(method, "wake_up")
        assert_int8(target, engine, name)
        assert engine.run(in_engine.counters)["vllm:spec_decode_num_accepted_tokens"] > 10
