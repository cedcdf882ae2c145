"""Scores of items after a query, each alone or all in one prompt, and reranking."""

import asyncio
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import reference, situations
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.running.routes import post
from tests.engines.suite.features.pooling import models
from tests.engines.suite.features.pooling.test_pooling import assert_close, options

pytestmark = pytest.mark.long
QUERY, *ITEMS = (text.random_prompt(length, "scored") for length in (40, 9, 1, 150, 23))
LABELS = text.random_prompt(3, "labels")


@cache
def with_delimiter(family="qwen3"):
    """Returns a model whose vocabulary has the token that SGLang puts between items."""
    config, weights = architectures.ARCHITECTURES[family]()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.tile(weights[name], (20, 1))
    return custom_checkpoint("wide", config | {"vocab_size": 20 * config["vocab_size"]}, weights)


def scoring(target, model, is_multi_item=True, **changes):
    start = situations.small_options(target, "qwen3", target.dtypes[0], **changes)
    flags = {"engine_arguments": {"enable_mis": True}, "server_arguments": ["--enable-mis"]}
    return replace(start, model=model, **flags if is_multi_item else {})


def expected_scores(model, query, items):
    rows = np.array([reference.logits(model, query + item, [0])[0] for item in items])
    return np.exp(reference.log_softmax(rows[:, LABELS]))


def score_beside_others(engine):
    """Two scoring requests and an ordinary one arrive together, while a long prompt keeps the model busy."""

    def generate(prompt):
        return engine.async_generate(input_ids=prompt, sampling_params={"max_new_tokens": 2})

    def score(query, items):
        return engine.async_score(query, items, LABELS, apply_softmax=True)

    async def run_all():
        calls = generate(QUERY * 10), score(QUERY, ITEMS), generate(QUERY), score(ITEMS[0], ITEMS[::-1])
        return await asyncio.gather(*calls)

    return [result.scores for result in engine.loop.run_until_complete(run_all())[1::2]]


@pytest.mark.parametrize(
    ("family", "is_multi_item"), [("qwen3", False), ("qwen3", True), ("mistral", True), ("deepseek_v3", True)]
)
def test_scores(target, family, is_multi_item):
    model = with_delimiter(family)
    with target.offline(scoring(target, model, is_multi_item)) as engine:
        first, second = engine.run(score_beside_others)
        assert_close(first, expected_scores(model, QUERY, ITEMS), engine.dtype)
        assert_close(second, expected_scores(model, ITEMS[0], ITEMS[::-1]), engine.dtype)


def test_multi_item_scoring_is_refused_with_recurrent_layers_and_padded_steps(target):
    start = scoring(target, checkpoint("qwen3_moe"), ranks=2)
    start.engine_arguments["attn_dp_size"] = 2
    with pytest.raises(EngineError, match="--attn-dp-size"), target.offline(start):
        pass
    start = scoring(target, checkpoint("qwen3_next"))
    with pytest.raises(EngineError, match="no mask between items"), target.offline(start):
        pass


def test_scoring_and_a_decoder_as_reranker_through_the_server(target, tmp_path):
    model, template = checkpoint("smollm2"), tmp_path / "reranker.jinja"
    instruction = 'The answer can only be "yes" or "no".\n'
    template.write_text(instruction + "{{ messages[0].content }}\n{{ messages[1].content }}\nAnswer:")
    start = scoring(target, model, is_multi_item=False)
    query, documents = "Is the sky blue?", ["The sky is blue.", "Fish swim."]
    with target.serve(replace(start, server_arguments=["--chat-template", str(template)])) as server:
        body = {"query": QUERY, "items": ITEMS[:2], "label_token_ids": LABELS, "apply_softmax": True}
        given = post(server, "/v1/score", model=model, **body)["scores"]
        assert_close(given, expected_scores(model, QUERY, ITEMS[:2]), server.dtype)
        yes, no = (text.encode(model, word)[0] for word in ("yes", "no"))
        prompts = [text.encode(model, f"{instruction}{query}\n{each}\nAnswer:") for each in documents]
        rows = np.array([reference.logits(model, prompt, [0])[0, [yes, no]] for prompt in prompts])
        assert_close(
            rerank(server, query, documents), np.exp(reference.log_softmax(rows))[:, 0], server.dtype
        )


def rerank(server, query, documents):
    results = post(server, "/v1/rerank", query=query, documents=documents)
    return [result["score"] for result in sorted(results, key=lambda result: result["index"])]


def test_a_cross_encoder_through_the_server(target):
    import torch
    import transformers

    model = models.bert(1)
    oracle = transformers.BertForSequenceClassification.from_pretrained(model, dtype=torch.float32)
    expected = [
        oracle(
            torch.tensor([QUERY + item]), token_type_ids=torch.tensor([[0] * len(QUERY) + [1] * len(item)])
        )
        for item in ITEMS
    ]
    with target.serve(options(target, model, is_encoder=True)) as server:
        given = rerank(server, text.decode(model, QUERY), [text.decode(model, item) for item in ITEMS])
        assert_close(given, [each.logits.item() for each in expected], server.dtype)
