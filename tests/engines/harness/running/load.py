"""Loads a server with many clients, some of which cancel or send bad requests."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.text import random_prompt

REQUESTS = 200
CLIENTS = 32
MALFORMED = [
    {"temperature": -1},
    {"top_p": 7},
    {"max_tokens": -5},
    {"max_tokens": "many"},
    {"messages": 5, "prompt": {"not": "text"}},
]


def run_load(server, seed):
    """A tenth of the requests are cancelled, a tenth are bad, and every other answer is checked."""
    rng = random.Random(seed)
    kinds = [cancelled] * 20 + [too_long] * 10 + [malformed] * 10
    kinds += [whole, streamed] * ((REQUESTS - len(kinds)) // 2)
    jobs = [(kind, number) for number, kind in enumerate(kinds)]
    rng.shuffle(jobs)

    def send(job):
        kind, number = job
        return kind(server.endpoint("chat" if number // 2 % 2 else "completions"), number)

    with ThreadPoolExecutor(CLIENTS) as clients:
        answers = [answer for answer in clients.map(send, jobs) if answer]
    assert len(answers) == REQUESTS - 40
    compare.assert_all_greedy(server.model, answers, server.dtype)


def words_for(number):
    """Returns one of so few prompts that many are cached or in flight twice. Some share a long prefix."""
    variant = number % 23
    return random_prompt(135 * (variant % 5 == 0), "system") + random_prompt(3 + 2 * variant, "load")


def checked(api, number, complete):
    words, length = words_for(number), 3 + number % 23 % 8
    completion = complete(words, Sampling(length))
    assert (len(completion.tokens), completion.finish_reason) == (length, "length"), completion
    return api.prompt(words), completion


def whole(api, number):
    return checked(api, number, lambda *request: api.complete(*request)[0])


def streamed(api, number):
    return checked(api, number, api.stream)


def cancelled(api, number):
    with api.create(words_for(number), Sampling(300), stream=True) as chunks:
        for _ in zip(range(number % 4), chunks, strict=False):
            pass


def too_long(api, number):
    words = random_prompt(api.server.options.max_length + 50, "too long")
    if api.server.driver.too_long_is_a_finish_reason:
        assert api.create(words, Sampling()).choices[0].finish_reason == "error"
    else:
        assert_client_error(api, words, stream=bool(number % 2))


def malformed(api, number):
    assert_client_error(api, words_for(number), **MALFORMED[number % len(MALFORMED)])


def assert_client_error(api, words, **fields):
    try:
        answer = api.create(words, Sampling(), **fields)
    except openai.APIStatusError as error:
        status, answer = error.status_code, error.response.text
    else:
        status, answer = 200, list(answer) if fields.get("stream") else answer
    if not 400 <= status < 500:
        pytest.fail(f"{api.interface} gave {status} for {len(words)} tokens and {fields}: {answer}")
