"""A trainer in another process drives a server. vLLM's own tests cover its routes."""

from dataclasses import replace

import openai
import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.suite.features.training import PROMPTS, halves_of, spelling, trained, trainer

pytestmark = [pytest.mark.long, pytest.mark.needs("sleep_mode"), pytest.mark.engine("sglang", "lmdeploy")]


def roll_out(server, model):
    endpoint = server.endpoint("completions")
    answers = [(prompt, endpoint.complete(prompt, Sampling(10))[0]) for prompt in PROMPTS]
    compare.assert_all_greedy(model, answers, server.dtype)


def assert_no_answer(server, words):
    with pytest.raises((EngineError, openai.APIStatusError), match=words):
        server.endpoint("completions").complete(PROMPTS[1], Sampling(2))


@pytest.mark.parametrize("ranks", [1, 2])
def test_tensors_over_http_and_through_a_group(target, ranks):
    served, options = spelling(target).Served, situations.small_options(target, "qwen3", None, ranks=ranks)
    old, new = options.model, trained(options.model)
    with target.serve(replace(options, dtype=target.dtypes[0], server_arguments=served.flags)) as server:
        calls = served(server)
        roll_out(server, old)
        calls.sleep()
        assert_no_answer(server, "sleep")
        calls.wake("weights")
        with trainer.sharing_by_name():
            calls.update(halves_of(new))
        calls.wake("kv_cache")
        roll_out(server, new)
        # This trainer has no device, so only a server on the host can join its group.
        if target.is_host:
            with trainer.group_with(server) as send:
                calls.broadcast(send, halves_of(old))
            roll_out(server, old)
