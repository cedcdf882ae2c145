"""Rotary embeddings whose angles depend on the length of the sequence."""

import torch
from transformers import AutoModelForCausalLM

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.scenarios.engine import started
from tests.engines.lmdeploy_tests.scenarios.requests.sending import request, together

TRAINED, NEW_TOKENS = 64, 12
WORDS = random_prompt(150, "rotary")
# They stay within the trained length, outgrow it while decoding, fill it, and are longer from the start.
PROMPTS = [WORDS[:20], WORDS[:58], WORDS[:TRAINED], WORDS[: TRAINED + 1], WORDS]


def assert_each_is_scaled_alone(use_cache, **fields):
    config, weights = architectures.llama()
    model = custom_checkpoint("scaled_rotary", config | fields, weights)

    def expected(prompt):
        # A model of transformers remembers the greatest length that it has seen.
        fresh, ids = AutoModelForCausalLM.from_pretrained(model).float(), torch.tensor([prompt])
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": use_cache}
        return fresh.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    wanted = list(map(expected, PROMPTS))
    with started(model, cache_tokens=1024, chunk_tokens=48, prefix_caching=True) as pipeline:
        for _ in ("with an empty cache", "with the prefixes cached"):
            answers = together(pipeline, *(request(prompt, max_new_tokens=NEW_TOKENS) for prompt in PROMPTS))
            wrong = [
                len(prompt)
                for prompt, one, right in zip(PROMPTS, answers, wanted, strict=True)
                if one.tokens != right
            ]
            assert not wrong, f"the answers to the prompts of {wrong} tokens are not transformers'"


def dynamic_scaling_follows_each_sequence():
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    assert_each_is_scaled_alone(use_cache=True, max_position_embeddings=TRAINED, rope_scaling=scaling)


def long_rope_follows_each_sequence():
    """Without a cache, transformers does for any model what it does for Phi-3: it computes all keys again."""
    factors = {"short_factor": [1 + i / 64 for i in range(64)], "long_factor": [2 + i / 8 for i in range(64)]}
    scaling = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": TRAINED, **factors}
    lengths = {"max_position_embeddings": 4 * TRAINED, "original_max_position_embeddings": TRAINED}
    assert_each_is_scaled_alone(use_cache=False, rope_scaling=scaling, **lengths)
