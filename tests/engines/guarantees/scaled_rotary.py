"""Models whose rotary angles depend on the length of the sequence, and transformers' answers from them."""

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.text import random_prompt

TRAINED, NEW_TOKENS = 64, 12
WORDS = random_prompt(150, "rotary")
# They stay within the trained length, outgrow it while decoding, fill it, and are longer from the start.
PROMPTS = [WORDS[:20], WORDS[:58], WORDS[:TRAINED], WORDS[: TRAINED + 1], WORDS]

_FACTORS = {"short_factor": [1 + i / 64 for i in range(64)], "long_factor": [2 + i / 8 for i in range(64)]}
_TRAINED = {"original_max_position_embeddings": TRAINED}
_FIELDS = {
    "dynamic": {"max_position_embeddings": TRAINED, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {
        "max_position_embeddings": 4 * TRAINED,
        "rope_scaling": {"rope_type": "longrope", "factor": 4.0, **_TRAINED, **_FACTORS},
        **_TRAINED,
    },
}


def scaled_checkpoint(kind):
    config, weights = architectures.llama()
    return custom_checkpoint("scaled_rotary", config | _FIELDS[kind], weights)


def expected_answers(engine, kind):
    """Runs in an engine's process, where transformers can be imported."""
    import torch
    from transformers import AutoModelForCausalLM

    def expected(prompt):
        # A model of transformers remembers the greatest length that it has seen.
        fresh = AutoModelForCausalLM.from_pretrained(scaled_checkpoint(kind)).float()
        # Without a cache, transformers does for any model what it does for Phi-3: it computes all keys again.
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": kind == "dynamic"}
        ids = torch.tensor([prompt])
        return fresh.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    return list(map(expected, PROMPTS))


def wrong_lengths(answers, expected):
    return [
        len(prompt) for prompt, *pair in zip(PROMPTS, answers, expected, strict=True) if pair[0] != pair[1]
    ]
