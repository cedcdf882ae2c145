"""One in-process engine: the real scheduler, Triton's reach, vLLM's further options, and refusals."""

import re

import numpy as np
import pytest

from dlpatch.engines.vllm.support import SUPPORT
from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.checks.scheduling import Capacity
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests import in_engine, scheduler_rig, triton_reach
from tests.engines.vllm_tests.starts import IN_PROCESS, since

pytestmark = pytest.mark.vendor("cpu")

CAPACITY = Capacity()
PROMPT = random_prompt(12, "options")

# What stands in for the Triton kernels of vLLM's runners, by a pattern of their file.
REPLACED_BY = {
    r"sample/(logprob|prompt_logprob)": "logprobs.py",
    r"rejection_sampler|structured_outputs": "sampler.py",
    r"sample/(ops/|bad_words|gumbel|greedy_argmax|logit_bias|min_p|penalties)": "sampler.py",
    r"block_table|buffer_utils|input_batch|gpu/states|model_runner|ubatch_utils|worker/utils": "step.py",
    r"mm/rope": "images.py",
    r"spec_decode/": "drafter.py, for MTP; other methods are refused",
}
REFUSED_AS = {
    r"mamba|ssm": "hybrid models",
    r"cp_utils|pcp_manager": "context parallelism",
    r"pp_utils": "pipeline parallelism",
    r"thinking_budget": "thinking_token_budget",
    r"trace_replay": "trace replay",
    r"watermark": "watermarking",
    r"batch_shard": "batch-sharded sampling",
    r"sample/output": "returning the sampling mask",
    r"prompt_embeds": "prompt embeddings",
    r"metrics/logits": "counting NaNs",
}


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


def test_the_scheduler_runs_cached_prefills_alone(engine):
    engine.run(scheduler_rig.check_isolation, CAPACITY)


def test_the_scheduler_mixes_them_without_the_patch(engine):
    engine.run(scheduler_rig.check_mixing, CAPACITY)


def test_each_triton_kernel_of_the_runner_is_replaced_or_refused(engine):
    kernels = engine.run(triton_reach.runner_kernels)
    assert sum(map(len, kernels.values())) > 30
    known = "|".join(REPLACED_BY | REFUSED_AS)
    assert {file: names for file, names in kernels.items() if not re.search(known, file)} == {}

    every_option = Sampling(
        temperature=0.8,
        top_k=20,
        top_p=0.9,
        min_p=0.01,
        seed=1,
        n=2,
        presence_penalty=0.1,
        frequency_penalty=0.1,
        repetition_penalty=1.1,
        logit_bias={300: 1.0},
        bad_words=["a b"],
        min_tokens=2,
        logprobs=2,
        prompt_logprobs=2,
    )
    samplings = [Sampling(), every_option, Sampling(regex="[a-z ]+")]
    files, reachable = engine.run(triton_reach.reach, [Request(random_prompt(120, 1), s) for s in samplings])
    assert "v1/core/sched/scheduler.py" in files and engine.run(triton_reach.named_by_a_known_launcher)
    assert reachable == set()
    assert files & kernels.keys() == set()


def test_allowed_tokens(engine):
    allowed = [301, 333, 402]
    tokens, _ = engine.run(in_engine.sample, PROMPT, {"temperature": 0, "allowed_token_ids": allowed})
    scores = reference.logits(engine.model, PROMPT, tokens)[:, allowed]
    assert tokens == [allowed[best] for best in scores.argmax(axis=1)]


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


def test_a_refused_request_leaves_the_engine_serving(engine):
    with pytest.raises(EngineError, match="Prompt logprobs of a request that reads"):
        engine.run(in_engine.sample, PROMPT, {"prompt_logprobs": 1, "skip_reading_prefix_cache": False})
    with pytest.raises(EngineError, match="Token id -5 is out of vocabulary"):
        engine.run(in_engine.sample, [300, -5], {})
    situations.generate(engine, [PROMPT], [4])


@pytest.mark.parametrize("key", [key for key, row in SUPPORT.refused().items() if row.example])
def test_refused_before_any_worker_starts(engine, key):
    with pytest.raises(EngineError, match=re.escape(SUPPORT.refusal(key))):
        engine.run(in_engine.configure, engine.model, SUPPORT.rows[key].example)


def test_ray_is_refused_without_an_accelerator(engine):
    with pytest.raises(EngineError, match="does not support the Ray executor"):
        engine.run(in_engine.configure, engine.model, {"distributed_executor_backend": "ray"})


@pytest.mark.parametrize(
    ("scheme", "change", "missing"),
    [
        ("awq", {"bits": 8}, "8-bit AWQ linear"),
        ("awq", {"quant_method": "gptq", "desc_act": False, "sym": True}, "gptq linear"),
        ("compressed_tensors", {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "a quantised KV cache"),
    ],
)
def test_a_quantisation_is_refused_naming_its_op(engine, scheme, change, missing):
    config, weights = QUANTISED[scheme]()
    config["quantization_config"] |= change
    with pytest.raises(EngineError, match=missing):
        engine.run(in_engine.configure, custom_checkpoint("changed", config, weights), {})


@since("0.35")
@pytest.mark.long
def test_a_model_is_refused_naming_its_op(engine):
    config, weights = ARCHITECTURES["qwen3"]()
    config |= {"architectures": ["BloomForCausalLM"], "model_type": "bloom", "n_head": 4, "n_layer": 2}
    with pytest.raises(EngineError, match="needs attention with ALiBi"):
        engine.run(in_engine.load, custom_checkpoint("alibi", config, weights))
