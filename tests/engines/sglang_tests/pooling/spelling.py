"""How SGLang pools."""

from dataclasses import replace

import numpy as np

from tests.engines.harness import text
from tests.engines.harness.checks.reference import log_softmax


def for_pooling(options, is_encoder):
    """An encoder keeps the options for chunks and the prefix cache, which dlpatch must switch off."""
    return replace(
        options,
        engine_arguments={"is_embedding": True, **options.engine_arguments},
        server_arguments=["--is-embedding", *options.server_arguments],
    )


def embed(engine, model, prompts):
    return [result["embedding"] for result in engine.encode([text.decode(model, it) for it in prompts])]


def classify(engine, model, prompts):
    return np.exp(log_softmax(np.array(embed(engine, model, prompts))))
