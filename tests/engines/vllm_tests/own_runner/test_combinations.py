"""Features together. Every start also has prefix caching, chunks, preemption, grammars and async scheduling.

It has graphs where the vendor has them. Between them, the starts hold every pair of the other features.
"""

import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.storage import cache_folder
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.in_engine import counters
from tests.engines.vllm_tests.own_runner import in_engine, models
from tests.engines.vllm_tests.starts import since, small


class Start(NamedTuple):
    """Each has LoRA, sleep, weight updates, prompt embeddings, a logits processor and the profiler."""

    drafter: str | None = None
    ranks: int = 1
    stages: int = 1


STARTS = [
    pytest.param(Start("ngram"), id="ngram"),
    pytest.param(Start("eagle3", ranks=2), id="eagle3-ranks", marks=pytest.mark.long),
    pytest.param(Start("eagle3", stages=2), id="eagle3-stages", marks=pytest.mark.long),
    pytest.param(Start(ranks=2, stages=2), id="ranks-stages", marks=pytest.mark.long),
]
pytestmark = since("0.34")
each_start = pytest.mark.parametrize("start", STARTS)
PROMPTS = [random_prompt(length, "together") for length in (9, 150, 33, 1, 140)]


def traces(start):
    return cache_folder() / "traces" / "-".join(map(str, start))


@pytest.fixture
def engine(target, start):
    arguments = {
        "speculative_config": start.drafter and models.speculation(start.drafter, 2),
        "pipeline_parallel_size": start.stages,
        "enable_lora": True,
        "max_loras": 2,
        "fully_sharded_loras": start.ranks > 1 and start.stages > 1,
        "enable_sleep_mode": True,
        "sleep_preserve_parameter_names": ["draft.*"],
        "enable_prompt_embeds": True,
        "logits_processors": [f"{__package__}.processors:Ban"],
        "profiler_config": {"profiler": "torch", "torch_profiler_dir": str(traces(start))},
        "worker_extension_cls": f"{__package__}.in_engine.Extension",
        "disable_log_stats": False,
    }
    # The simulator has two devices unless it is told otherwise.
    devices = {"DLPATCH_SIMULATOR_OPTIONS": "devices=4"} if start.ranks * start.stages > 2 else {}
    options = small(target, "qwen3", ranks=start.ranks, engine_arguments=arguments, environment=devices)
    options = replace(options, model=models.predictable(), start_method="spawn" if start.stages > 1 else None)
    return target.shared(target.offline, options)


def adapters(base):
    """Three adapters, which is one more than fit at once, and plain requests."""
    return [
        models.adapter(base, 8),
        None,
        models.adapter(base, 4, ("q_proj", "v_proj")),
        models.adapter(base, 16),
        None,
    ]


def check(engine, base=None, tokens=12, prompts=PROMPTS):
    """Answers with adapters, without, and from embeddings, all in one batch."""
    base, requests = (
        base or engine.model,
        [Request(prompt, Sampling(tokens, logprobs=3)) for prompt in prompts],
    )
    # An adapter does not know its base, so it is the same file for any.
    embedded = [1] if base == engine.model else []
    answers = engine.run(in_engine.generate, requests, adapters(engine.model), embedded)
    for model, prompt, answer in zip(adapters(base), prompts, answers, strict=True):
        assert len(answer.tokens) == tokens
        compare.assert_greedy(model or base, prompt, answer, engine.dtype)


def test_the_starts_hold_every_pair():
    starts = [each.values[0] for each in STARTS]
    for pair in combinations(Start._fields, 2):
        assert any(all(getattr(start, name) not in (None, 1) for name in pair) for start in starts), pair


@each_start
def test_adapters_plain_requests_and_embeddings_in_one_batch(engine, start):
    assert engine.run(in_engine.is_async)
    check(engine)
    # Now from the prefix cache, which must keep the adapters apart.
    with engine.observed.watch() as steps:
        check(engine)
    assert any(part.cached >= 128 and part.new > 3 for step in steps for part in step)
    first, second = (
        reference.greedy(model, PROMPTS[0], 12) for model in (engine.model, adapters(engine.model)[0])
    )
    assert first != second, "the adapter changes nothing"
    assert not start.drafter or engine.run(counters)["vllm:spec_decode_num_accepted_tokens"]


@each_start
def test_preemption(engine):
    before = engine.run(counters)["vllm:num_preemptions"]
    check(engine, tokens=150, prompts=[random_prompt(110, index) for index in range(5)])
    assert engine.run(counters)["vllm:num_preemptions"] > before


@each_start
def test_a_grammar_and_a_logits_processor(engine):
    prompt, adapter = PROMPTS[0], adapters(engine.model)[0]
    best = reference.greedy(adapter, prompt, 3)[-1]
    requests = [Request(prompt, Sampling(30, regex="[a-m]{5} [n-z]{5}")), Request(prompt, Sampling(20))]
    constrained, banned = engine.run(in_engine.generate, requests, [adapter] * 2, [0], {0: ord("a"), 1: best})
    assert re.fullmatch("[b-m]{5} [n-z]{5}", constrained.text)
    scores = reference.logits(adapter, prompt, banned.tokens).copy()
    scores[:, best] = float("-inf")
    compare.assert_best(engine.model, compare.shortfall(scores, banned.tokens), engine.dtype)


@each_start
def test_the_profiler_writes_a_trace_for_each_worker(target, engine, start):
    if target.stand_ins and target.capabilities["triton"]:
        pytest.skip("a trace of Triton's interpreter takes minutes to write")
    before = set(traces(start).glob("*.pt.trace.json*"))
    engine.run(in_engine.method, "start_profile")
    check(engine, tokens=2)
    engine.run(in_engine.method, "stop_profile")
    written = set(traces(start).glob("*.pt.trace.json*")) - before
    assert len(written) >= start.ranks * start.stages and all(path.stat().st_size > 1000 for path in written)
    for path in written:
        Path(path).unlink()


@each_start
def test_sleep_gives_the_memory_back(engine, target):
    (weights, cache), *_ = engine.run(in_engine.rpc, "bytes_held")
    engine.run(in_engine.method, "sleep", 1)
    # At this level the weights go to the host, where a host has them already.
    assert engine.run(in_engine.rpc, "bytes_held")[0] == [weights * (target.is_host or target.stand_ins), 0]
    engine.run(in_engine.method, "wake_up")
    assert engine.run(in_engine.rpc, "bytes_held")[0] == [weights, cache]
    check(engine)


@each_start
def test_new_weights_after_deep_sleep(engine):
    other = models.predictable(0.3)
    engine.run(in_engine.method, "sleep", 2)
    (weights, cache), *_ = engine.run(in_engine.rpc, "bytes_held")
    assert cache == 0 and weights < 1.1e6, "only what the drafter shares may stay"
    engine.run(in_engine.method, "wake_up", ["weights"])
    engine.run(in_engine.rpc, "reload_weights", {"weights_path": other})
    engine.run(in_engine.method, "wake_up", ["kv_cache"])
    check(engine, other)
    engine.run(in_engine.rpc, "reload_weights", {"weights_path": engine.model})
    engine.run(in_engine.method, "reset_prefix_cache")
    situations.batched(engine)
