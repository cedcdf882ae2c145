"""Embeddings, classification, rewards and reranking, for decoders and for encoders."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import reference, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.tokenizer import SPECIAL_IDS
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.running.routes import post
from tests.engines.suite.features.pooling import models

pytestmark = pytest.mark.needs("pooling")
# lmdeploy has reward models only.
embeds = pytest.mark.engine("sglang", "vllm")
PROMPTS = [text.random_prompt(length, "pooled") for length in (1, 30, 200, 7)]
ENCODERS = {
    "bert": models.bert,
    "roberta": lambda labels=0: models.bert(labels, is_roberta=True),
    "gemma": models.embedding_gemma,
}


def spelling(target):
    return importlib.import_module(f"tests.engines.{target.engine}_tests.pooling.spelling")


def options(target, model, is_encoder=False, **changes):
    small = replace(situations.small_options(target, "qwen3", target.dtypes[0], **changes), model=model)
    return small if target.engine == "lmdeploy" else spelling(target).for_pooling(small, is_encoder)


def assert_close(given, expected, dtype):
    np.testing.assert_allclose(given, expected, atol=1e-4 if dtype == "float32" else 2e-2)


def unit(vector):
    return vector / np.linalg.norm(vector)


@embeds
@pytest.mark.long
def test_a_decoders_embeddings_with_chunks_and_prefix_hits(target):
    model = checkpoint("qwen3")
    with target.offline(options(target, model)) as engine:
        for is_cached in (False, True):
            with engine.observed.watch() as steps:
                given = engine.run(spelling(target).embed, model, PROMPTS)
            assert_close(given, [unit(reference.pooled(model, it)[-1]) for it in PROMPTS], engine.dtype)
            assert (sum(part.new for part in prefills(steps)) < 200) == is_cached


@embeds
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        pytest.param("bert", 1, marks=pytest.mark.engine("sglang")),
        *(pytest.param(*it, marks=pytest.mark.long) for it in (("bert", 2), ("roberta", 1))),
        pytest.param("gemma", 1, marks=[pytest.mark.long, pytest.mark.engine("sglang")]),
    ],
)
def test_an_encoders_embeddings(target, kind, ranks):
    model = ENCODERS[kind]()
    # The later prompts begin as an earlier one does, which must not make them reuse anything.
    with target.offline(options(target, model, is_encoder=True, ranks=ranks)) as engine:
        for prompts in (PROMPTS, [PROMPTS[2][:150], PROMPTS[2]]):
            given = engine.run(spelling(target).embed, model, prompts)
            # For EmbeddingGemma, SGLang adds a last token and takes the mean of all.
            ending = [SPECIAL_IDS["<|im_end|>"]] * (kind == "gemma")
            states = [reference.pooled(model, it + ending)[: None if ending else 1] for it in prompts]
            assert_close(given, [unit(each.mean(0)) for each in states], engine.dtype)
        assert "vision_attention" in engine.observed.ops()


@embeds
@pytest.mark.long
@pytest.mark.parametrize("kind", ["decoder", "bert", "roberta"])
def test_classification(target, kind):
    model = ENCODERS.get(kind, models.decoder_classifier)(3)
    with target.offline(options(target, model, kind in ENCODERS)) as engine:
        given = engine.run(spelling(target).classify, model, PROMPTS)
        expected = [np.exp(reference.log_softmax(reference.pooled(model, it))) for it in PROMPTS]
        assert_close(given, expected, engine.dtype)


def rewards_of_lmdeploy(pipeline, model, prompts):
    return pipeline.get_reward_score(prompts)


@pytest.mark.long
@pytest.mark.engine("sglang", "lmdeploy")
@pytest.mark.parametrize("interface", ["offline", "server"])
def test_rewards(target, interface):
    (model, reward), prompts = models.reward_model(), PROMPTS[1:]
    is_lmdeploy = target.engine == "lmdeploy"
    with (target.offline if interface == "offline" else target.serve)(options(target, model)) as engine:
        # The second round finds the prompts in the prefix cache.
        for _ in range(2):
            if interface == "offline":
                given = engine.run(
                    rewards_of_lmdeploy if is_lmdeploy else spelling(target).embed, model, prompts
                )
            elif is_lmdeploy:
                given = [item["data"] for item in post(engine, "/pooling", input=prompts)["data"]]
            else:
                given = [item["embedding"] for item in post(engine, "/classify", input_ids=prompts)]
            assert_close(np.ravel(given), list(map(reward, prompts)), engine.dtype)


@embeds
@pytest.mark.long
def test_an_encoders_embeddings_through_the_server(target):
    model = models.bert()
    with target.serve(options(target, model, is_encoder=True)) as server:
        given = [item.embedding for item in server.client.embeddings.create(model=model, input=PROMPTS).data]
        assert_close(given, [unit(reference.pooled(model, prompt)[0]) for prompt in PROMPTS], server.dtype)
