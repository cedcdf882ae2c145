"""Perplexities and prompt logprobs: their values, their memory and their neighbours."""

import contextlib

import numpy as np

from tests.engines.harness.checks import compare, reference
from tests.engines.harness.models import checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import async_engine_of, engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, started
from tests.engines.lmdeploy_tests.scenarios.requests.sending import ask, request, together, while_running

MODEL = checkpoint("qwen2")
# It takes three chunks, the last of one token, and each whole chunk takes two slices.
CHUNK, LONG = 384, random_prompt(769, "scored")
SIZES = {"chunk_tokens": CHUNK, "max_length": 1024, "cache_tokens": 2048}


def expected(prompt):
    """Returns transformers' logprobs before each token but the first."""
    return reference.logprobs(MODEL, prompt[:1], prompt[1:])


@contextlib.contextmanager
def in_slices(pipeline):
    model, rows = engine_of(pipeline).executor.model_agent.patched_model.get_model(), []
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[-2])):
        yield
    assert max(rows) <= 256, f"{max(rows)} rows of logits at once"


def a_perplexity_takes_little_memory():
    prompts = [PROMPT, PROMPT[:2], LONG[:300], LONG]
    with started(MODEL, **SIZES) as pipeline, in_slices(pipeline):
        given = pipeline.get_ppl(prompts)
    wanted = [-expected(prompt)[range(len(prompt) - 1), prompt[1:]].mean() for prompt in prompts]
    compare.assert_close(MODEL, np.subtract(given, wanted), "float32")


def prompts_are_scored_beside_other_requests():
    asked = [(PROMPT, 0, 1), (PROMPT, 8, 3), (PROMPT, len(PROMPT) - 1, 1), (PROMPT[:5], 0, 1)]
    asked += [(LONG, start, 2) for start in (0, CHUNK - 1, CHUNK, 500)]
    scoring = [
        request(prompt, max_new_tokens=0, logprob_start_len=start, logprobs=top)
        for prompt, start, top in asked
    ]
    with started(MODEL, prefix_caching=True, **SIZES) as pipeline:
        plain = ask(pipeline)
        with in_slices(pipeline):
            answers = together(pipeline, *(one for scored in scoring for one in (scored, request())))
    assert answers[1::2] == [plain] * len(asked), "a neighbour has changed"
    for (prompt, start, top), answer in zip(asked, answers[::2], strict=True):
        assert answer.finish_reason == "length"
        for token, given, row in zip(
            prompt[start + 1 :], answer.logprobs, expected(prompt)[start:], strict=True
        ):
            assert given.keys() == {token, *np.argsort(-row)[:top]}
            assert np.allclose(list(given.values()), row[list(given)], atol=1e-3)


def a_request_for_no_tokens_leaves_the_batch_whole():
    with started(MODEL) as pipeline:
        plain, engine = ask(pipeline, max_new_tokens=20), async_engine_of(pipeline)
        # Like a reward, logits are asked for with max_new_tokens=0.
        answer, _ = while_running(
            pipeline, request(max_new_tokens=20), lambda: engine.async_get_logits([PROMPT[:7]])
        )
        assert [answer, ask(pipeline, max_new_tokens=20)] == [plain] * 2, (
            "a request continued another's sequence"
        )
