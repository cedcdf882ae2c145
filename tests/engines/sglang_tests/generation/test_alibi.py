"""Baichuan-13B. In transformers, Llama stands in for it, without rotation and with the bias as a mask."""

import numpy as np
import pytest

from tests.engines.harness.checks import compare, reference, situations
from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.generation.calls import load, masked_logits, started

pytestmark = [pytest.mark.long, pytest.mark.needs("alibi")]

# Six is no power of two, like the model's own 40.
HEADS = 6


def checkpoints():
    sizes = {"hidden_size": 128 * HEADS, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    config, weights = architectures.dense(architectures.base_config("LlamaForCausalLM", "llama", **sizes))
    packed = dict(weights)
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.self_attn"
        packed[f"{name}.W_pack.weight"] = np.concatenate(
            [packed.pop(f"{name}.{x}_proj.weight") for x in "qkv"]
        )
    baichuan = custom_checkpoint("baichuan", config | {"architectures": ["BaichuanForCausalLM"]}, packed)
    return baichuan, custom_checkpoint("baichuan_as_llama", config, weights)


def expected_logits(engine, folder, tokens):
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    bias = build_alibi_tensor(torch.ones(1, len(tokens)), HEADS, torch.float32)
    mask = bias + torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
    return masked_logits(load(folder), tokens, mask, torch.zeros(1, len(tokens), dtype=torch.long)).numpy()


def assert_answers(target, **changes):
    baichuan, llama = checkpoints()
    with started(target, {}, model=baichuan, **changes) as engine:
        prompts = [random_prompt(length, "alibi") for length in (7, 200)]
        for prompt, answer in situations.answer(engine, prompts, [16, 16], 3):
            logits = engine.run(expected_logits, llama, [*prompt, *answer.tokens[:-1]])[len(prompt) - 1 :]
            expected = reference.log_softmax(logits)
            compare.assert_best(llama, compare.shortfall(expected, answer.tokens), engine.dtype)
            compare.assert_close(llama, compare.logprob_errors(expected, answer), engine.dtype)
        assert "alibi_attention" in engine.observed.ops()


def test_its_answers_in_chunks_and_in_a_batch(target):
    assert_answers(target)


@pytest.mark.on_host
def test_without_the_patch_they_are_wrong(target):
    with pytest.raises(AssertionError):
        assert_answers(target, unpatched=["alibi_slopes"])
