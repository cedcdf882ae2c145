"""Starts prefill and decode nodes, and stands where a proxy would."""

import json
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.processes import Child
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.driver import completion, parameters

PREFILL, DECODE = "kv_producer", "kv_consumer"
ASK_FOR_CACHE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}


def as_node(options, role, connector="DlpatchConnector", **settings):
    transfer = {"kv_connector": connector, "kv_role": role, **settings}
    return replace(
        options,
        engine_arguments=options.engine_arguments | {"kv_transfer_config": transfer},
        server_arguments=[*options.server_arguments, "--kv-transfer-config", json.dumps(transfer)],
    )


def in_engine(engine, prompts, offers, sampling):
    """Returns each request's answer, and its offer."""
    given = [parameters(sampling) for _ in prompts]
    for params, offer in zip(given, offers, strict=True):
        params.extra_args = {"kv_transfer_params": offer}
    outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], given, use_tqdm=False)
    return [(completion(it.outputs[0], it), it.kv_transfer_params) for it in outputs]


def offers_of(prefill, prompts):
    results = prefill.run(in_engine, prompts, [ASK_FOR_CACHE] * len(prompts), Sampling(1))
    return [offer for _, offer in results]


def through_both(prefill, decode, prompts, longest_row=1):
    """Returns (prompt, completion) pairs. The decode node must compute only the last token of a prompt."""
    offers = offers_of(prefill, prompts)
    with decode.observed.watch() as steps:
        answers = [answer for answer, _ in decode.run(in_engine, prompts, offers, Sampling(8, logprobs=3))]
    assert [answer.finish_reason for answer in answers] == ["length"] * len(prompts)
    assert max(part.new for step in steps for part in step) <= longest_row
    return list(zip(prompts, answers, strict=True))


def behind(url, server, **client_options):
    """Returns the server as a client sees it through the proxy at that address."""
    seen = copy(server)
    seen.url, seen.client = url, server.client.with_options(base_url=f"{url}/v1", **client_options)
    return seen


@contextmanager
def router(target, prefill, decode, *after_prefill):
    port = free_port()
    command = ["vllm-router", "--vllm-pd-disaggregation", "--port", str(port), "--decode", decode.url]
    command += ["--prometheus-port", str(free_port()), "--prefill", prefill.url, *after_prefill]
    with closing(Child(command, target.environment(), is_engine=False)) as child:
        seen = behind(f"http://127.0.0.1:{port}", decode)
        child.wait_for(seen._is_healthy, "the router answered")
        yield seen


@contextmanager
def without_prefills(node):
    """Checks that the node runs steps, and that none of its ranks computes a prompt."""

    def steps():
        return {rank: node.observed.read("steps", rank) for rank in node.observed.ranks()}

    before = steps()
    yield
    parts = [
        part for rank, its in steps().items() for step in its[len(before.get(rank, ())) :] for part in step
    ]
    assert parts and max(new for _, new in parts) == 1


def assert_serves(proxy, decode):
    with without_prefills(decode):
        for api in map(proxy.endpoint, ("chat", "completions")):
            words = random_prompt(200, api.interface)
            for answer in (*api.complete(words, Sampling(8)), api.stream(words, Sampling(8))):
                compare.assert_greedy(api.model, api.prompt(words), answer, api.dtype)
