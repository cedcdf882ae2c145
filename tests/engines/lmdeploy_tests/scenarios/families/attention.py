"""Sparse attention, sinks and ALiBi."""

import json
from pathlib import Path
from unittest import mock

import torch

from tests.engines.harness.checks import compare
from tests.engines.harness.models import SURVEYED, architectures, checkpoint, custom_checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.scenarios.engine import answer, started
from tests.engines.survey.models import tiny_checkpoint

LONG_PROMPT = random_prompt(150, "families")


def _generates(family, **changes):
    model = tiny_checkpoint(SURVEYED[family][0], **changes).folder
    with started(model, max_batch=2, chunk_tokens=128) as pipeline:
        compare.assert_greedy(model, LONG_PROMPT, answer(pipeline, LONG_PROMPT, logprobs=3), "float32")
    return json.loads((Path(model) / "config.json").read_text())


def deepseek_attends_to_a_few_positions():
    assert 2 * _generates("deepseek_v32")["index_topk"] < len(LONG_PROMPT)


def glm_reuses_the_positions_of_an_earlier_layer():
    layers = {"num_hidden_layers": 4, "mlp_layer_types": None, "layer_types": None}
    config = _generates("glm_moe_dsa", indexer_types=["full", "shared"] * 2, **layers)
    assert 2 * config["index_topk"] < len(LONG_PROMPT)


def gpt_oss_clamps_as_its_config_says():
    _generates("gpt_oss", swiglu_limit=0.1, swiglu_alpha=1.2)


def only_harmonys_vocabulary_is_decoded_by_it():
    from lmdeploy import tokenizer

    tokens = json.loads((Path(checkpoint("gpt_oss")) / "tokenizer.json").read_text())
    tokens["added_tokens"].append(tokens["added_tokens"][0] | {"id": 9999, "content": "<|channel|>"})
    config, weights = architectures.qwen2()
    config |= {"model_type": "gpt_oss"}
    published = custom_checkpoint("harmony", config, weights, {"tokenizer.json": tokens})
    # The real class would download its vocabulary.
    with mock.patch.object(tokenizer, "GptOssTokenizer") as harmony:
        assert tokenizer.Tokenizer(published).model is harmony.return_value
        assert tokenizer.Tokenizer(checkpoint("gpt_oss")).model is not harmony.return_value, "Harmony decodes"


def alibi_has_the_published_slopes():
    """Baichuan-13B has ALiBi, and 40 heads. Only older releases have that model."""
    from lmdeploy.pytorch.nn import Attention
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata
    from dlpatch.kernels.batch import Batch

    tokens, heads, size = 30, 40, 128
    query, key, value = torch.randn(3, tokens, heads, size, generator=torch.Generator().manual_seed(0))
    batch = Batch([tokens], [tokens], torch.tensor([[0, 1]]).int(), torch.arange(tokens).int())
    caches = torch.zeros(2, 2, 16, heads, size)
    output = Attention(heads, size, alibi=True)(query, key, value, *caches, StepMetadata(batch, False))
    bias = build_alibi_tensor(torch.ones(1, tokens), heads, torch.float32)
    mask = bias + torch.full((tokens, tokens), -torch.inf).triu(1)
    by_head = (x.transpose(0, 1) for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask).transpose(0, 1)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)
