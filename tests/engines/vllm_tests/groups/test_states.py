"""Recurrent states and windows under vLLM's scheduler. The shared suite has the ordinary situations."""

import re

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.groups import in_engine
from tests.engines.vllm_tests.in_engine import counters, error_of, without
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small

pytestmark = [pytest.mark.long, since("0.35")]
DRAFTS = {
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    },
    "disable_log_stats": False,
}


def started(target, family, caches=True, **arguments):
    options = small(target, family, prefix_caching=caches, engine_arguments=arguments, environment=IN_PROCESS)
    return target.shared(target.offline, options)


def test_a_slot_is_clean_after_a_cancelled_or_a_failed_request(target):
    engine = started(target, "qwen3_next")
    engine.run(in_engine.cancel_midway, [random_prompt(n, "cancelled") for n in (7, 200, 30)], 4)
    situations.batched(engine)
    engine.run(in_engine.spoil_and_forget)
    situations.batched(engine)


@pytest.mark.on_host
@pytest.mark.parametrize("patch", ["no_state_copies", "plain_state_metadata"])
def test_a_hybrid_model_does_not_start_without(target, patch):
    call = in_engine.start_and_answer, checkpoint("qwen3_next")
    assert re.search("Error", started(target, "qwen3_next").run(without, patch, error_of, *call))


@pytest.mark.parametrize(("family", "caches"), [("qwen3_next", False), ("qwen3_next", True), ("lfm2", True)])
def test_accepted_and_rejected_drafts_leave_the_right_state(target, family, caches):
    engine = started(target, family, caches, num_gpu_blocks_override=400, **DRAFTS)
    # Each prompt holds every token, so that there is always a draft. The answers cross the ends of blocks.
    prompts = [random_prompt(length, "drafts") for length in (100, 120, 245, 250)]
    answers = situations.answer(engine, prompts, [150, 150, 40, 40], 3)
    compare.assert_all_greedy(engine.model, answers, engine.dtype)
    counts = engine.run(counters)
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    # The next turns start from states that drafts have left.
    turns = [prompt + answer.tokens + random_prompt(3, "turn") for prompt, answer in answers]
    steps = situations.generate(engine, turns[:1], [8]) + situations.generate(engine, turns[1:], [8] * 3)
    assert (steps[0][0].cached > len(prompts[0])) == caches, steps


def test_a_hit_within_a_block_starts_from_a_copy(target):
    engine = started(target, "qwen3_next", prefix_match_unit=16)
    shared = random_prompt(200, "partial")
    situations.generate(engine, [shared], [4])
    steps = situations.generate(engine, [shared + random_prompt(n, "tail") for n in (5, 9)], [8, 8])
    assert {part.cached for part in situations.prefills(steps)} == {192}, steps


def test_a_window_layer_holds_only_its_window(target):
    tokens = started(target, "gpt_oss").run(in_engine.most_blocks_held, random_prompt(20, "window"), 400)
    assert tokens["FullAttentionManager"] >= 420
    assert tokens["SlidingWindowManager"] <= 24 + 2 * max(16, target.smallest_block)
