"""Embeddings, classification and reranking, for decoders and for encoders."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import reference
from tests.engines.harness.models import checkpoint
from tests.engines.suite.features.pooling import models
from tests.engines.vllm_tests.own_runner import in_engine
from tests.engines.vllm_tests.own_runner.models import adapter
from tests.engines.vllm_tests.own_runner.test_served import post
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.34")]
PROMPTS = [text.random_prompt(length, "pooled") for length in (1, 30, 200, 7)]


def options(target, model, is_encoder=False, ranks=1, **arguments):
    whole_prompts = {"chunk_tokens": 512, "prefix_caching": False, "cache_tokens": None} if is_encoder else {}
    given = small(
        target, "qwen3", ranks=ranks, engine_arguments={"runner": "pooling", **arguments}, **whole_prompts
    )
    return replace(given, model=model)


def assert_close(given, expected, dtype):
    np.testing.assert_allclose(given, expected, atol=1e-4 if dtype == "float32" else 1e-2)


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 2)])
def test_a_decoders_embeddings_with_chunks_prefix_hits_adapters_and_sleep(target, ranks, stages):
    base = checkpoint("qwen3")
    adapters = [None, adapter(base, 8), None, adapter(base, 8)]
    features = {"enable_lora": True, "enable_sleep_mode": True, "pipeline_parallel_size": stages}
    start = options(target, base, ranks=ranks, convert="embed", **features)
    if target.simulate and ranks * stages > 2:
        start.environment["DLPATCH_SIMULATOR_OPTIONS"] = "devices=4"
    with target.offline(start) as engine:
        for round_ in range(3):
            if round_ == 2:
                engine.run(in_engine.method, "sleep", 1)
                engine.run(in_engine.method, "wake_up")
            given = engine.run(in_engine.pool, "embed", PROMPTS, adapters)
            expected = [
                unit(reference.pooled(a or base, p)[-1]) for a, p in zip(adapters, PROMPTS, strict=True)
            ]
            assert_close(given, expected, engine.dtype)


@pytest.mark.parametrize("is_encoder", [False, True], ids=["decoder", "encoder"])
def test_classification(target, is_encoder):
    model = models.bert(3) if is_encoder else models.decoder_classifier(3)
    with target.offline(options(target, model, is_encoder)) as engine:
        given = engine.run(in_engine.pool, "classify", PROMPTS)
        assert_close(
            given, [np.exp(reference.log_softmax(reference.pooled(model, p))) for p in PROMPTS], engine.dtype
        )


def test_an_encoders_embeddings_through_the_server(target):
    model = models.bert()
    with target.serve(options(target, model, is_encoder=True)) as server:
        given = [item.embedding for item in server.client.embeddings.create(model=model, input=PROMPTS).data]
        assert_close(given, [unit(reference.pooled(model, prompt)[0]) for prompt in PROMPTS], server.dtype)


@pytest.mark.parametrize("is_encoder", [False, True], ids=["decoder", "encoder"])
def test_reranking_through_the_server(target, is_encoder):
    model = models.bert(1) if is_encoder else models.decoder_classifier(1)
    query, *documents = (text.decode(model, prompt) for prompt in PROMPTS[1:])
    with target.serve(options(target, model, is_encoder)) as server:
        results = post(server, "/rerank", model=model, query=query, documents=documents)["results"]
        scores = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
        logits = np.array([reference.pooled(model, PROMPTS[1] + document)[0] for document in PROMPTS[2:]])
        assert_close(scores, 1 / (1 + np.exp(-logits)), server.dtype)
