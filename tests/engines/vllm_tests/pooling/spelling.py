"""How vLLM pools."""

from dataclasses import replace

from tests.engines.vllm_tests.own_runner.in_engine import pool


def for_pooling(options, is_encoder):
    whole_prompts = {"chunk_tokens": 512, "prefix_caching": False, "cache_tokens": None} if is_encoder else {}
    return replace(
        options, engine_arguments={"runner": "pooling", **options.engine_arguments}, **whole_prompts
    )


def embed(llm, model, prompts):
    return pool(llm, "embed", prompts)


def classify(llm, model, prompts):
    return pool(llm, "classify", prompts)
