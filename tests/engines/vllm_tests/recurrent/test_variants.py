"""What the survey's one start of each hybrid does not reach: other settings, ranks, and scheduling."""

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.checks.situations import TEXT_ONLY
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.survey import outcomes, pairs
from tests.engines.survey.models import has_towers, tiny_checkpoint
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest]
OWN_DEFINITIONS = [
    "ZayaForCausalLM",
    *(f"{name}ForConditionalGeneration" for name in ("Inkling", "Inkling2", "Glm5Next", "Qwen4Exp")),
]
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def options_for(model, dtype="float32", ranks=1, prefix_caching=False, **arguments):
    arguments |= {"tokenizer_mode": "hf"} | (TEXT_ONLY["vllm"] if has_towers(model.config) else {})
    sizes = pairs.SIZES | {"cache_tokens": 8192, "ranks": ranks, "prefix_caching": prefix_caching}
    environment = IN_PROCESS if ranks == 1 else {}
    return Options(model.folder, dtype, engine_arguments=arguments, environment=environment, **sizes)


def assert_right(engine, model, prompts, precision="float32"):
    answers = engine.generate([Request(prompt, Sampling(8, logprobs=3)) for prompt in prompts])
    for prompt, (answer,) in zip(prompts, answers, strict=True):
        expected = model.logprobs(prompt, answer.tokens)
        compare.assert_best(model.folder, compare.shortfall(expected, answer.tokens), precision)
        compare.assert_close(model.folder, compare.logprob_errors(expected, answer), precision)


@pytest.mark.on_host
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("Mamba2ForCausalLM", {"time_step_limit": [0.05, 0.1]}),
        ("FalconH1ForCausalLM", {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
        ("FalconH1ForCausalLM", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("KimiLinearForCausalLM", {"rms_norm_eps": 1e-6}),
        ("ZayaForCausalLM", {"attention_bias": True, "cca_time0": 3, "cca_time1": 3}),
    ],
    ids=["time steps", "norm before gate", "gate before norm", "epsilon", "biases and widths"],
)
def test_the_configs_settings_count(target, architecture, changes):
    outcome = pairs.run(target, architecture, **changes)
    assert outcome.kind == outcomes.RIGHT, f"{outcome.detail}\n{outcome.output[-4000:]}"


@pytest.mark.dtype("float32")
@pytest.mark.needs("tensor_parallel")
@pytest.mark.parametrize(
    "architecture",
    [
        *(
            f"{name}ForCausalLM"
            for name in ("Qwen3Next", "KimiLinear", "NemotronH", "GraniteMoeHybrid", "Lfm2")
        ),
        *OWN_DEFINITIONS,
    ],
)
def test_two_ranks(target, architecture):
    """Nemotron's norm has groups for each rank, and Granite's one that spans both."""
    model = tiny_checkpoint(architecture)
    with target.offline(options_for(model, ranks=2)) as engine:
        assert_right(engine, model, pairs.PROMPTS)


@pytest.mark.on_host
def test_kimis_experts_do_not_load_on_two_ranks_without(target):
    options = options_for(tiny_checkpoint("KimiLinearForCausalLM"), ranks=2)
    options.environment["DLPATCH_DISABLE"] = "vllm.unpadded_kimi_experts"
    with pytest.raises(EngineError, match="has no values for"), target.offline(options):
        pass


@pytest.mark.dtype("float32")
@pytest.mark.parametrize("architecture", OWN_DEFINITIONS)
def test_histories_follow_cached_prefixes_and_drafts(target, architecture):
    model, shared = tiny_checkpoint(architecture), random_prompt(200, "histories")
    with target.offline(options_for(model, prefix_caching=True, speculative_config=NGRAMS)) as engine:
        assert_right(engine, model, [shared, shared[:1]])
        assert_right(engine, model, [shared + shared[:3]])
        with engine.observed.watch() as steps:
            assert_right(engine, model, [shared + shared[5:9]])
    assert steps[0][0].cached, steps


@pytest.mark.dtype("float16")
@pytest.mark.parametrize("architecture", [*OWN_DEFINITIONS, "KimiLinearForCausalLM", "FalconH1ForCausalLM"])
def test_in_16_bits(target, architecture):
    """Rounding may change a choice of positions or experts. So prompts are short, and some take all."""
    changes = {}
    if architecture.startswith("Kimi"):
        changes = {"num_experts_per_token": 8}
    elif architecture.startswith("Glm"):
        changes = {
            "text_config": tiny_checkpoint(architecture).config["text_config"] | {"num_experts_per_tok": 8}
        }
    model = tiny_checkpoint(architecture, **changes)
    with target.offline(options_for(model, "float16")) as engine:
        assert_right(engine, model, [random_prompt(length, "rounded") for length in (5, 22)], "float16")


@pytest.mark.dtype("float16")
@pytest.mark.parametrize("state", ["float32", "auto", "bfloat16"])
def test_a_state_is_kept_in_the_dtype_that_is_asked_for_or_a_wider(target, state):
    model = tiny_checkpoint("Qwen3_5ForCausalLM")
    with target.offline(options_for(model, "float16", mamba_ssm_cache_dtype=state)) as engine:
        assert_right(engine, model, pairs.PROMPTS, "float16")
        assert engine.run(state_sizes) == ({2} if state == "auto" else {4})


def state_sizes(llm):
    def of_the_model(model):
        return {it.kv_cache[1].itemsize for it in model.modules() if "dlpatch_states" in vars(it)}

    return llm.apply_model(of_the_model)[0]


@pytest.mark.on_host
def test_a_drafter_that_needs_a_gpu_is_refused(target):
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    options = options_for(tiny_checkpoint("Qwen4ExpForConditionalGeneration"), speculative_config=drafts)
    with pytest.raises(EngineError, match=r"UnsupportedError: .*the method mtp"), target.offline(options):
        pass
