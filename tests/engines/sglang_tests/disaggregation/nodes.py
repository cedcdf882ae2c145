"""Starts prefill and decode nodes, and stands where the router would."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
import requests

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Sampling, is_before
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.running.processes import TIMEOUT, EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.driver import completion_of, sampling_params

MARKS = [pytest.mark.long, pytest.mark.skipif(is_before("sglang", "1"), reason="needs SGLang 1.0")]
GREEDY = Sampling(8, logprobs=3)


def small(target, family, *arguments, **changes):
    changes = {"cache_tokens": 8192, "server_arguments": arguments} | changes
    return situations.small_options(target, family, target.dtypes[0], **changes)


def post(server, route, body, timeout=TIMEOUT):
    answer = requests.post(f"{server.url}/{route}", json=body, timeout=timeout)
    if not answer.ok:
        raise EngineError(f"{answer.status_code}: {answer.text}")
    return answer.json() if answer.content else None


class Nodes(ExitStack):
    """A prefill node and a decode node, as a context manager."""

    def __init__(self, target, for_prefill, for_decode):
        super().__init__()
        self._target, self.port = target, free_port()
        self.for_prefill, self.for_decode = for_prefill, for_decode
        self.clients = self.enter_context(ThreadPoolExecutor(64))

    def __enter__(self):
        with ExitStack() as unless_started:
            unless_started.callback(self.close)
            with ThreadPoolExecutor() as both:
                self.prefill, self.decode = both.map(self.start, ("prefill", "decode"))
            unless_started.pop_all()
        return self

    def start(self, role, **changes):
        options = replace(self.for_prefill if role == "prefill" else self.for_decode, **changes)
        flags = ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", str(self.port)]
        options = replace(options, server_arguments=[*options.server_arguments, *flags])
        return self.enter_context(self._target.serve(options))

    def body(self, prompt, sampling=GREEDY, **fields):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port}
        room["bootstrap_room"] = 1 + secrets.randbits(62)
        logprobs = {"return_logprob": bool(sampling.logprobs), "top_logprobs_num": sampling.logprobs or 0}
        return {
            "input_ids": prompt,
            "sampling_params": sampling_params(sampling),
            **room,
            **logprobs,
            **fields,
        }

    def send(self, server, body):
        return self.clients.submit(post, server, "generate", body)

    def answers(self, prompts, sampling=GREEDY, **fields):
        """Returns (prompt, completion) pairs for prompts that arrive together."""
        bodies = [self.body(prompt, sampling, **fields) for prompt in prompts]
        calls = [(self.send(self.decode, body), self.send(self.prefill, body)) for body in bodies]
        results = [decoded.result() for decoded, _ in calls]
        assert all(prefilled.result() for _, prefilled in calls)
        self.retractions = sum(result["meta_info"]["num_retractions"] for result in results)
        return [(prompt, completion_of(it, sampling)) for prompt, it in zip(prompts, results, strict=True)]

    def check(self, answers, precision=None):
        compare.assert_all_greedy(self.decode.model, answers, precision or self.decode.dtype)

    def assert_serve_and_end_idle(self):
        with self.decode.observed.watch() as steps:
            self.check(self.answers([random_prompt(150, secrets.token_hex())]))
        assert steps and not prefills(steps)
        for node in (self.prefill, self.decode):
            node.wait_until_cache_is_free()
