"""Greedy generation in each situation that a scheduler can make. Each checks that it did arise.

They hold for any block size up to 128, on an engine started with `small_options`.
"""

import time

from tests.engines.harness.checks import compare
from tests.engines.harness.models import SURVEYED, checkpoint
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.text import random_prompt

CHUNK_TOKENS = 128
CACHE_TOKENS = 768
TEXT_ONLY = {
    "lmdeploy": {"language_model_only": True},
    "vllm": {"language_model_only": True},
    "sglang": {"disable_multimodal": True},
}


def small_options(target, family, dtype, **changes) -> Options:
    cache = max(CACHE_TOKENS, target.driver.least_cache_blocks * target.smallest_block)
    sizes = {"chunk_tokens": CHUNK_TOKENS, "cache_tokens": cache, "max_length": 512, "max_batch": 16}
    caching = not target.driver.gap("prefix_caching", family)
    if family in SURVEYED and "ForConditionalGeneration" in SURVEYED[family][0]:
        changes = {"engine_arguments": dict(TEXT_ONLY[target.engine])} | changes
    return Options(checkpoint(family), dtype, **{"prefix_caching": caching, **sizes, **changes})


def answer(engine, prompts, lengths, logprobs=None):
    """Returns (prompt, completion) pairs. It checks only their lengths."""
    requests = [Request(p, Sampling(n, logprobs=logprobs)) for p, n in zip(prompts, lengths, strict=True)]
    completions = [completion for (completion,) in engine.generate(requests)]
    for completion, length in zip(completions, lengths, strict=True):
        # SmolLM2 may end an answer by itself.
        assert len(completion.tokens) == length or completion.finish_reason == "stop", completion
    return list(zip(prompts, completions, strict=True))


def generate(engine, prompts, lengths):
    """Check the answers, and return the steps that made them. In 16 bits tokens alone say too little."""
    logprobs = None if engine.options.dtype == "float32" else 3
    with engine.observed.watch() as steps:
        answers = answer(engine, prompts, lengths, logprobs)
    compare.assert_all_greedy(engine.model, answers, engine.dtype)
    return steps


def alone(engine):
    steps = generate(engine, [random_prompt(41, "alone")], [16])
    assert prefills(steps) == [(0, 41)]


def batched(engine):
    """Batches prompts of different lengths, one of a single token, whose answers end at different steps."""
    prompts = [random_prompt(length, "batched") for length in (1, 17, 63, 5, 32)]
    steps = generate(engine, prompts, [20, 9, 14, 24, 12])
    assert max(map(len, steps)) > 1, "nothing was batched"


def prefix_caching(engine):
    shared = random_prompt(150, "prefix")
    generate(engine, [shared + random_prompt(9, "first")], [4])
    steps = generate(engine, [shared + random_prompt(length, "later") for length in (20, 3)], [8, 8])
    assert sum(part.new for part in prefills(steps)) < len(shared), f"the prefix was computed again: {steps}"


def long_prefix(engine):
    """A state is kept only at some lengths, and perhaps only once a second prompt has the prefix."""
    shared = random_prompt(290, "prefix")
    answers = [answer(engine, [shared + random_prompt(9, turn)], [8], 3)[0] for turn in ("first", "second")]
    with engine.observed.watch() as steps:
        answers += answer(engine, [shared + random_prompt(n, "later") for n in (20, 3)], [16, 16], 3)
    # In 16 bits, a few tokens say too little about a model that magnifies rounding.
    compare.assert_all_greedy(engine.model, answers, engine.dtype)
    assert sum(part.new for part in prefills(steps)) < 2 * len(shared) - 100, steps


def chunked_prefill(engine):
    steps = generate(engine, [random_prompt(300, "chunked")], [8])
    chunks = prefills(steps)
    assert len(chunks) > 2 and max(chunk.new for chunk in chunks) <= CHUNK_TOKENS, chunks


def eviction(engine, kept_by_a_prompt=256):
    """A prefix that was cached, and then pushed out, is computed again."""
    shared = random_prompt(150, "evicted")
    generate(engine, [shared], [2])
    hit = prefills(generate(engine, [shared + random_prompt(5, "hit")], [2]))[0].cached
    time.sleep(1)  # lmdeploy notes a block's last use in whole seconds, and breaks ties at random
    for index in range(engine.options.cache_tokens // kept_by_a_prompt + 1):
        generate(engine, [random_prompt(270, f"flood {index}")], [1])
    steps = generate(engine, [shared + random_prompt(6, "miss")], [8])
    assert prefills(steps)[0].cached < hit, "the whole prefix is still cached"


def preemption(engine, sequences=None, length=16):
    """Short prompts are all admitted, and their answers outgrow the cache."""
    sequences = sequences or engine.options.cache_tokens // 128
    prompts = [random_prompt(length, f"preempted {index}") for index in range(sequences)]
    steps = generate(engine, prompts, [140] * sequences)
    assert any(part.cached + part.new > length for part in prefills(steps)), "no sequence was resumed"


def cached_prefills_in_a_crowd(engine):
    """Mixes fresh prompts with prefix hits, a prefix shared in the batch, a chat's next turn, and chunks."""
    known, new = random_prompt(140, "known"), random_prompt(130, "new")
    ((_, turn),) = answer(engine, [known], [4])
    fresh = [random_prompt(length, "crowd") for length in (7, 12, 9)]
    cached = [
        # Short, for a scheduler that fits a prompt into the step before it looks for its prefix.
        known[:33] + random_prompt(3, "short hit"),
        known + turn.tokens + random_prompt(6, "turn"),
        known + random_prompt(5, "hit"),
        new + random_prompt(4, "sibling"),
        new + random_prompt(8, "sibling"),
        random_prompt(engine.options.chunk_tokens + 72, "long"),
    ]
    prompts = [*fresh[:2], *cached, fresh[2]]
    return generate(engine, prompts, [12] * len(prompts))
