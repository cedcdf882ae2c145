"""Sends requests with any field of `GenerationConfig`, alone or beside others."""

import asyncio
from dataclasses import dataclass, field, fields

import lmdeploy

from tests.engines.lmdeploy_tests.driver import async_engine_of, outputs
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, on_loop

GREEDY = {"max_new_tokens": 8, "do_sample": True, "top_k": 1, "temperature": 1.0}


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    text: str = ""
    finish_reason: str = "error"
    logprobs: list = field(default_factory=list)


def has_field(name):
    return name in {one.name for one in fields(lmdeploy.GenerationConfig)}


def request(prompt=PROMPT, **config):
    return prompt, lmdeploy.GenerationConfig(**GREEDY | config)


def regex(pattern):
    return {"type": "regex_schema", "regex_schema": pattern}


def scripted(*steps):
    """Returns logits processors that give the answer's tokens these scores in turn. The last ones stay."""

    def process(token_ids, logits):
        scores = steps[min(len(token_ids) - len(PROMPT), len(steps) - 1)]
        logits[:] = -100
        logits[list(scores)] = logits.new_tensor(list(scores.values()))
        return logits

    return [process]


async def send(pipeline, one):
    """The text of a request that has failed is its error."""
    try:
        parts = await outputs(async_engine_of(pipeline), *one)
    except RuntimeError as error:
        return Answer(text=str(error))
    return Answer(
        [int(token) for part in parts for token in part.token_ids or ()],
        "".join(part.response for part in parts),
        parts[-1].finish_reason,
        [row for part in parts for row in part.logprobs or ()],
    )


def together(pipeline, *requests):
    async def send_all():
        return await asyncio.gather(*(send(pipeline, one) for one in requests))

    return on_loop(pipeline, send_all())


def ask(pipeline, prompt=PROMPT, **config):
    return together(pipeline, request(prompt, **config))[0]


def while_running(pipeline, long_request, make_call):
    """Awaits `make_call()` again and again while the request runs. Returns its answer, and their results."""

    async def run():
        running, results = asyncio.ensure_future(send(pipeline, long_request)), []
        while not running.done():
            results.append(await make_call())
        return running.result(), results

    return on_loop(pipeline, run())


def beside(pipeline, one, **neighbour):
    """Returns the different answers that a request gets while a longer one runs."""
    long_request = request(max_new_tokens=30, **neighbour)
    other, answers = while_running(pipeline, long_request, lambda: send(pipeline, one))
    assert len(other.tokens) == 30, other
    return {tuple(answer.tokens) for answer in answers}
