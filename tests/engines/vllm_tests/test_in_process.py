"""Everything that one in-process engine can show: the scheduler, options, refusals, patches and bindings."""

import re
from importlib.metadata import version

import numpy as np
import pytest
from packaging.specifiers import SpecifierSet

from dlpatch.engines.shared.features import DENSE, LATENT, MIXTURES
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.arguments import ARGUMENTS
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.limits import Limits
from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.checks.scheduling import Capacity
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.protocol import Options, Request, Sampling, is_before
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests import in_engine, scheduler_rig
from tests.engines.vllm_tests.starts import IN_PROCESS, since

pytestmark = pytest.mark.on_host

CAPACITY = Capacity()
PROMPT = random_prompt(12, "options")
LEAN = pytest.mark.skipif(not is_before("vllm", "0.34"), reason="only the frozen runner lacks it")


def is_installed(versions):
    return version("vllm") in SpecifierSet(versions, prereleases=True)


@pytest.fixture
def engine(target):
    options = Options(
        checkpoint("llama"),
        "float32",
        chunk_tokens=CAPACITY.step_tokens,
        cache_tokens=CAPACITY.cache_tokens,
        max_batch=CAPACITY.step_sequences,
        max_length=320,
        environment=IN_PROCESS | {"DLPATCH_ENABLE": "vllm.isolate_cached_prefill"},
    )
    return target.shared(target.offline, options)


def test_the_start_logs_no_error(engine):
    assert not re.search("ERROR|Traceback", engine.child.output())


@since("0.34")
def test_the_install_brings_what_every_reasoning_and_tool_parser_imports(engine):
    assert engine.run(in_engine.parsers_that_do_not_import) == {}


def test_the_scheduler_runs_cached_prefills_alone(engine):
    engine.run(scheduler_rig.check_isolation, CAPACITY)


def test_the_scheduler_mixes_them_without_the_patch(engine):
    engine.run(scheduler_rig.check_mixing, CAPACITY)


def test_allowed_tokens(engine):
    allowed = [301, 333, 402]
    tokens, _ = engine.run(in_engine.sample, PROMPT, {"temperature": 0, "allowed_token_ids": allowed})
    scores = reference.logits(engine.model, PROMPT, tokens)[:, allowed]
    assert tokens == [allowed[best] for best in scores.argmax(axis=1)]


@since("0.35")
def test_prompt_logprobs_from_a_position_on(engine):
    prompt, start = random_prompt(100, "scored"), 37
    scores = engine.run(in_engine.prompt_logprobs, prompt, {"prompt_logprob_start": start})
    expected = reference.logprobs(engine.model, prompt[:1], prompt[1:])
    assert len(scores) == len(prompt) and not any(scores[: start + 1])
    errors = [scores[place] - expected[place - 1][prompt[place]] for place in range(start + 1, len(prompt))]
    compare.assert_close(engine.model, errors, "float32")


@pytest.mark.parametrize(
    ("patch", "method", "arguments", "feature"),
    [
        ("refuse_weight_updates", "collective_rpc", ["update_weights"], "Weight transfer"),
        pytest.param(
            "refuse_weight_updates", "collective_rpc", ["reload_weights"], "Updating weights", marks=LEAN
        ),
        ("refuse_sleep", "sleep", [1], "Sleep mode"),
        pytest.param(
            "refuse_cache_release", "release_kv_cache_memory", [], "Sleep mode", marks=since("0.31")
        ),
    ],
)
def test_a_refused_call_never_reaches_the_engine(engine, patch, method, arguments, feature):
    assert feature in error_of(engine, in_engine.call_in_front_end, method, arguments)
    compare.assert_all_greedy(engine.model, situations.answer(engine, [PROMPT], [4]), "float32")
    assert "reached the engine" in error_without(
        engine, patch, in_engine.call_in_front_end, method, arguments
    )


def test_named_logprobs_and_ranks(engine):
    named = [301, 333]
    tokens, rows = engine.run(in_engine.sample, PROMPT, {"seed": 3, "logprob_token_ids": named})
    for token, row, expected in zip(
        tokens, rows, reference.logprobs(engine.model, PROMPT, tokens), strict=True
    ):
        assert row.keys() == {token, *named}
        compare.assert_close(engine.model, [value - expected[t] for t, (value, _) in row.items()], "float32")
        assert token in named or row[token][1] == (expected >= expected[token]).sum()


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_modes(engine, mode):
    options = {"temperature": 0.5, "top_k": 3, "seed": 1, "logprobs": 3, "max_tokens": 4}
    tokens, rows = engine.run(in_engine.sample_in_mode, mode, PROMPT, options)
    expected = reference.logits(engine.model, PROMPT, tokens)
    if mode.startswith("processed"):
        expected = np.where(expected >= np.sort(expected)[:, [-3]], expected / 0.5, -np.inf)
    if mode.endswith("logprobs"):
        expected = reference.log_softmax(expected)
    errors = [
        value - want[t] for row, want in zip(rows, expected, strict=True) for t, (value, _) in row.items()
    ]
    assert len(errors) == 12
    compare.assert_close(engine.model, errors, "float32")


def test_prompt_logprobs_span_chunks(engine):
    prompt = random_prompt(230, "long")
    expected = reference.logprobs(engine.model, prompt[:1], prompt[1:])[np.arange(229), prompt[1:]]
    compare.assert_close(engine.model, engine.prompt_logprobs(prompt) - expected, "float32")


def test_a_seeded_request_ignores_its_neighbours_and_preemption(engine):
    seeded = Request(PROMPT, Sampling(150, temperature=1.0, seed=5))
    others = [Request(random_prompt(12, index), Sampling(150, temperature=1.0)) for index in range(3)]
    with engine.observed.watch() as steps:
        among_others = engine.generate([*others, seeded])[-1]
    assert any(part.new > len(PROMPT) for step in steps for part in step), "nothing was preempted"
    assert among_others[0].tokens == engine.generate([seeded])[0][0].tokens


def error_of(engine, function, *arguments):
    """Returns the error alone. An `EngineError` also holds earlier output, in which a pattern may match."""
    return engine.run(in_engine.error_of, function, *arguments)


def error_without(engine, patch, function, *arguments):
    return engine.run(in_engine.without, patch, in_engine.error_of, function, *arguments)


def test_a_refused_request_leaves_the_engine_serving(engine):
    error = error_of(
        engine, in_engine.sample, PROMPT, {"prompt_logprobs": 1, "skip_reading_prefix_cache": False}
    )
    assert error.startswith(f"VLLMValidationError: {SUPPORT.refusal('cached_prompt_logprobs')}")
    situations.generate(engine, [PROMPT], [4])


@since("0.35")
def test_prompt_logprobs_of_named_tokens(engine):
    named = [[301, 340]] * (len(PROMPT) - 1)
    expected = reference.logprobs(engine.model, PROMPT[:1], PROMPT[1:])[:, named[0]]
    compare.assert_close(
        engine.model, np.ravel(engine.run(in_engine.named_logprobs, PROMPT, named) - expected), "float32"
    )


@since("0.34")
def test_more_tokens_than_the_runners_tables_hold(engine):
    allowed = [300 + index % 9 for index in range(1025)]
    options = {"temperature": 0, "allowed_token_ids": allowed, "logit_bias": {303: 4.0, 400: 99.0}}
    tokens, _ = engine.run(in_engine.sample, PROMPT, options)
    scores = reference.logits(engine.model, PROMPT, tokens)[:, 300:309] + 4 * np.eye(9)[3]
    assert tokens == (300 + scores.argmax(axis=1)).tolist()
    tokens, _ = engine.run(
        in_engine.sample, PROMPT, {"min_tokens": 16, "stop_token_ids": list(range(280, 408))}
    )
    assert len(tokens) == 16
    assert "64 bits" in error_of(engine, in_engine.sample, PROMPT, {"seed": 2**63})
    situations.generate(engine, [PROMPT], [4])


@LEAN
@pytest.mark.parametrize(
    "arguments", [{"enable_lora": True}, {"runner": "pooling"}, {"pipeline_parallel_size": 2}], ids=str
)
def test_the_frozen_runner_names_the_release_that_has_a_feature(engine, arguments):
    assert "Upgrade to vLLM 0.34" in error_of(engine, in_engine.configure, engine.model, arguments)


@since("0.34")
@pytest.mark.parametrize(
    ("family", "arguments", "refused"),
    [
        ("qwen3_moe", {"enable_lora": True, "fully_sharded_loras": True}, "fully sharded LoRA in experts"),
        (
            "qwen3_moe",
            {"enable_lora": True, "data_parallel_size": 2},
            "LoRA in experts with data parallelism",
        ),
        (
            "llama",
            {"speculative_config": {"method": "suffix", "num_speculative_tokens": 2}},
            "SuffixSpeculator",
        ),
    ],
    ids=["sharded experts", "replicated experts", "suffix"],
)
def test_a_kind_of_lora_or_speculation_is_refused_by_name(engine, family, arguments, refused):
    assert refused in error_of(engine, in_engine.configure, checkpoint(family), arguments)


@since("0.34")
def test_each_argument_is_classed_and_those_without_effect_are_reported(engine):
    assert engine.run(in_engine.argument_names) - ARGUMENTS.classed == set()
    assert "no effect here" not in engine.child.output()
    given = {
        "moe_backend": "triton",
        "compilation_config": {"cudagraph_mode": "FULL"},
        "additional_config": {"a": 1},
    }
    notices = engine.run(in_engine.notices_about, engine.model, given)
    for name, notice in zip(
        ("moe_backend", "cudagraph_mode", "a", "from_the_future"), sorted(notices, key=_order), strict=True
    ):
        assert f"`{name}`" in notice
    assert (
        engine.run(in_engine.without, "report_unused_arguments", in_engine.notices_about, engine.model, given)
        == []
    )


def _order(notice):
    return ("newer" in notice, "additional_config" in notice, "compilation_config" in notice)


def test_a_negative_token_id_is_refused(engine):
    assert "Token id -5 is out of vocabulary" in error_of(engine, in_engine.validate, [300, -5])
    if is_installed("<0.28"):
        assert error_without(engine, "refuse_negative_token_ids", in_engine.validate, [300, -5]) == ""


@pytest.mark.parametrize("key", [key for key, row in SUPPORT.refused().items() if row.example])
def test_refused_before_any_worker_starts(engine, key):
    error = error_of(engine, in_engine.configure, engine.model, SUPPORT.rows[key].example)
    assert error.startswith(f"UnsupportedError: {SUPPORT.refusal(key)}")


def test_each_refused_setting_exists_in_the_releases_that_it_is_declared_for(engine):
    """A setting that vLLM renames would switch its refusal off."""
    expected = {path for path, members in compat.SETTINGS.items() if all(m.exists for m in members)}
    assert engine.run(in_engine.existing_settings, list(compat.SETTINGS)) == expected


def test_each_difference_between_releases_has_the_right_range(engine):
    members = [value for value in vars(compat).values() if isinstance(value, compat.Member)]
    exists = {str(member.declaration.target): member.exists for member in members}
    assert engine.run(in_engine.existing_members, list(exists)) == set(filter(exists.get, exists)) != set()


def test_options_are_held_to_the_vendors_limits(engine):
    def arguments(**given):
        return (
            in_engine.block_size_within,
            Limits(dtypes=("float16",), block_sizes=(128,)),
            engine.model,
            given,
        )

    assert engine.run(*arguments(dtype="float16")) == 128
    assert "the block size 32" in error_of(engine, *arguments(dtype="float16", block_size=32))
    assert "the dtype float32" in error_of(engine, *arguments(dtype="float32"))


@pytest.mark.long
@since("0.36")
def test_a_deepseek_v4_block_is_raised_to_a_size_that_the_vendor_takes(engine):
    limits, given = Limits(block_sizes=(128,)), {"block_size": 32, "tokenizer_mode": "hf"}
    assert engine.run(in_engine.block_size_within, limits, checkpoint("deepseek_v4"), given) == 128


def test_an_override_that_scales_the_rotary_embedding_keeps_its_base(engine):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    call = in_engine.rope_after, engine.model
    assert engine.run(*call, scaling)["rope_theta"] == 10000
    assert engine.run(*call, scaling | {"rope_theta": 5.0})["rope_theta"] == 5
    assert not engine.run(in_engine.without, "keep_rope_theta", *call, scaling).get("rope_theta")


def test_ray_is_refused_without_an_accelerator(engine):
    error = error_of(engine, in_engine.configure, engine.model, {"distributed_executor_backend": "ray"})
    assert "does not support the Ray executor" in error


@pytest.mark.parametrize(
    ("change", "arguments", "named"),
    [
        ({"bits": 8}, {}, "8-bit AWQ weights"),
        ({}, {"quantization": "gptq"}, "format is awq"),
        ({}, {"load_format": "sharded_state"}, "load_format=sharded_state"),
    ],
)
def test_a_quantised_checkpoint_is_refused_before_its_weights_are_read(engine, change, arguments, named):
    config, weights = QUANTISED["awq"]()
    config["quantization_config"] |= change
    assert named in error_of(
        engine, in_engine.configure, custom_checkpoint("changed", config, weights), arguments
    )


def test_modelslims_word_is_no_known_quantisation_without_the_patch(engine):
    configure = in_engine.configure, checkpoint("modelslim"), {"quantization": "ascend"}
    assert "Unknown quantization method" in error_without(engine, "checkpoint_format", *configure)
    assert error_of(engine, *configure) == ""


def test_vllm_finds_no_platform_without_the_patch(engine):
    resolve = in_engine.call, "vllm.platforms:resolve_current_platform_cls_qualname"
    assert engine.run(in_engine.without, "platform", *resolve).endswith(".UnspecifiedPlatform")
    assert engine.run(*resolve).endswith(".DlpatchPlatform")


@pytest.mark.parametrize(
    ("patch", "function"), [("empty_device_cache", "empty_cache"), ("empty_pinned_cache", "empty_host_cache")]
)
def test_torch_demands_an_accelerator_without(engine, patch, function):
    call = in_engine.call, f"torch.accelerator:{function}"
    assert "Cannot access accelerator" in error_without(engine, patch, *call)
    assert error_of(engine, *call) == ""


# The remaining tests start further engines in the same process, which costs about a second each.


def answer_with(engine, family, dtype="float32", prompt=PROMPT):
    return engine.run(in_engine.answer_with, checkpoint(family), {"dtype": dtype}, prompt)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(family, marks=[] if family in ("llama", "deepseek_v3") else pytest.mark.long)
        for family in [*DENSE, *MIXTURES, *LATENT]
    ],
)
def test_every_layer_of_a_text_model_is_on_a_kernel(engine, model):
    prompt, answer, fallbacks = answer_with(engine, model)
    compare.assert_greedy(checkpoint(model), prompt, answer, "float32")
    assert fallbacks == []


def test_every_layer_of_the_transformers_backend_is_on_a_kernel(engine):
    arguments = {"dtype": "float32", "model_impl": "transformers"}
    prompt, answer, fallbacks = engine.run(in_engine.answer_with, engine.model, arguments, PROMPT)
    compare.assert_greedy(engine.model, prompt, answer, "float32")
    assert fallbacks == [] or not is_installed(">=0.35")


@pytest.mark.parametrize(
    ("patch", "model", "error"),
    [
        ("latent_prefill", "deepseek_v3", "(?i)flash.?att"),
        ("quantised_checkpoints", "modelslim", "Invalid quantization method"),
    ],
)
def test_the_start_fails_without(engine, patch, model, error):
    assert re.search(
        error, error_without(engine, patch, in_engine.answer_with, checkpoint(model), {}, PROMPT)
    )


@since("0.35")
@pytest.mark.long
def test_a_model_is_refused_naming_its_op(engine):
    config, weights = ARCHITECTURES["qwen3"]()
    config |= {"architectures": ["Step1ForCausalLM"], "num_attention_groups": 2}
    error = error_of(engine, in_engine.answer_with, custom_checkpoint("alibi", config, weights), {}, PROMPT)
    assert "needs attention with ALiBi by the square root" in error
