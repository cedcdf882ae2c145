"""A request whose activations overflow float16 gets an error, and takes no other request with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.guarantees.fuzzing import client
from tests.engines.guarantees.fuzzing.dialect import engines_with_a_dialect
from tests.engines.guarantees.fuzzing.overflow import OVERFLOWING, overflowing_checkpoint
from tests.engines.harness import text
from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.text import random_prompt

pytestmark = [pytest.mark.long, pytest.mark.engine(*engines_with_a_dialect())]


@pytest.fixture
def server(target):
    sizes = {"chunk_tokens": 128, "cache_tokens": 1024, "max_length": 512, "max_batch": 16}
    caching = not target.driver.cache_in_use_counts_prefixes
    options = Options(overflowing_checkpoint(), "float16", prefix_caching=caching, **sizes)
    return target.shared(target.serve, options)


def assert_fails(server, words, **fields):
    body = {"model": server.name, "prompt": text.decode(server.model, words), "max_tokens": 8, **fields}
    if server.driver.gap("logprobs", "completions"):
        body.pop("logprobs", None)
    reply = client.send(server.url, "/v1/completions", body)
    assert (reply.status >= 400 or server.driver.too_long_is_a_finish_reason) and "bfloat16" in reply.text, (
        reply.text
    )


def answer(server, words, length, logprobs=None):
    (completion,) = server.endpoint("completions").complete(words, Sampling(length, logprobs=logprobs))
    assert len(completion.tokens) == length
    return words, completion


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "logprobs": 1}, {"temperature": 1, "stream": True}],
    ids=["greedy", "sampled", "streamed"],
)
def test_only_that_request_fails(server, fields):
    with ThreadPoolExecutor() as threads:
        # The logprobs of a step's requests may travel together.
        logprobs = None if server.driver.gap("logprobs", "completions") else fields.get("logprobs")
        neighbour = threads.submit(answer, server, random_prompt(9, "neighbour"), 100, logprobs)
        while not neighbour.done():
            assert_fails(server, [*random_prompt(5, "short"), OVERFLOWING], **fields)
            assert_fails(server, [OVERFLOWING, *random_prompt(200, "chunked")], **fields)
    compare.assert_all_greedy(server.model, [neighbour.result()], "float16")
    server.wait_until_cache_is_free()


@pytest.mark.needs("logit_bias", "completions")
def test_it_may_overflow_while_it_decodes(server):
    assert_fails(server, random_prompt(5, "decoding"), temperature=0, logit_bias={OVERFLOWING: 100})


@pytest.mark.parametrize("tail", [3, 200], ids=["one_chunk", "several_chunks"])
def test_what_it_left_in_the_cache_harms_no_later_request(server, tail):
    """Later requests share its prefix, or get its blocks with NaN in the slots that they have not filled."""
    shared = random_prompt(70, f"shared {tail}")
    assert_fails(server, [*shared, OVERFLOWING, *random_prompt(tail, "tail")], temperature=0)
    answers = [answer(server, shared + random_prompt(4, "after"), 4)]
    for index in range(6):
        assert_fails(server, [OVERFLOWING, *random_prompt(200, f"flood {index}")], temperature=0)
    answers += [answer(server, random_prompt(length, "later"), 4) for length in (3, 21, 140)]
    compare.assert_all_greedy(server.model, answers, "float16")
