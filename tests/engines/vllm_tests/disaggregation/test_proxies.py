"""The proxies that do not pass the prefill node's answer on."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import openai
import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.disaggregation.layerwise_proxy import layerwise_proxy
from tests.engines.vllm_tests.disaggregation.nodes import (
    DECODE,
    PREFILL,
    as_node,
    assert_serves,
    behind,
    router,
    without_prefills,
)
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, pytest.mark.on_host, pytest.mark.mooncake, since("0.36")]
HOLD_SECONDS = 20
SETTINGS = {"mooncake_protocol": "tcp", "hold_seconds": HOLD_SECONDS}


@contextmanager
def both_nodes(target, connector, for_prefill, for_decode):
    with ExitStack() as stack:
        yield [
            stack.enter_context(target.serve(as_node(*node, connector, kv_connector_extra_config=SETTINGS)))
            for node in ((for_prefill, PREFILL), (for_decode, DECODE))
        ]


@contextmanager
def failing(decode, reason):
    began, logged = time.monotonic(), len(decode.child.output())
    with pytest.raises(openai.InternalServerError, match="No cache came from the prefill node"):
        yield
    assert time.monotonic() - began < 30 and reason in decode.child.output()[logged:]


def check(server, prompt, completions):
    compare.assert_all_greedy(server.model, [(prompt, each) for each in completions], server.dtype)


def assert_odd_requests_are_served(proxy):
    api = proxy.endpoint("completions")
    check(proxy, one_token := random_prompt(1, "short"), api.complete(one_token, Sampling(4, logprobs=3)))
    # vLLM allows several choices only when it samples.
    choices = api.complete(prompt := random_prompt(40, "choices"), Sampling(4), n=3, temperature=1, top_k=1)
    assert len(choices) == 3
    check(proxy, prompt, choices)


class CalledAtOnce:
    """Says to each node what vLLM's example proxy says."""

    def __init__(self, prefill, decode, port):
        self._prefill, self._api = prefill, decode.endpoint("completions")
        self._source = {"remote_bootstrap_addr": f"http://127.0.0.1:{port}", "remote_engine_id": "stale"}

    def prefill(self, name, replica=0):
        node = behind(
            self._prefill.url, self._prefill, default_headers={"X-data-parallel-rank": str(replica)}
        )
        params = {"do_remote_decode": True, "transfer_id": name}
        node.endpoint("completions").create(random_prompt(90, name), Sampling(1), kv_transfer_params=params)

    def decode(self, name):
        prompt = random_prompt(90, name)
        check(
            self._api.server, prompt, self._api.complete(prompt, Sampling(8, logprobs=3), **self._for(name))
        )

    def decode_and_leave(self, name):
        with self._api.create(random_prompt(90, name), Sampling(8), stream=True, **self._for(name)):
            time.sleep(1)

    def _for(self, name):
        return {"kv_transfer_params": {"do_remote_prefill": True, "transfer_id": name, **self._source}}


@pytest.mark.newest
def test_vllms_mooncake_connector_with_two_prefill_replicas(target):
    options, port = small(target, "qwen3_next", cache_tokens=8192), free_port()
    replicas = replace(
        options,
        server_arguments=["--data-parallel-size", "2", "--api-server-count", "1"],
        environment={"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port)},
    )
    with (
        both_nodes(target, "MooncakeConnector", replicas, options) as (prefill, decode),
        ThreadPoolExecutor(2) as clients,
    ):
        with router(target, prefill, decode, str(port), "--kv-connector", "mooncake") as proxy:
            assert_serves(proxy, decode)
            assert_odd_requests_are_served(proxy)
        proxy = CalledAtOnce(prefill, decode, port)
        with without_prefills(decode):
            for replica in (0, 1):
                waiting = clients.submit(proxy.decode, f"early {replica}")
                time.sleep(1.5)
                assert not waiting.done()
                proxy.prefill(f"early {replica}", replica)
                waiting.result()
        # A client that leaves while the prefill goes on frees that cache at once.
        proxy.decode_and_leave("cancelled")
        proxy.prefill("cancelled")
        with failing(decode, f"no prefill node got this request in {HOLD_SECONDS} seconds"):
            waiting = clients.submit(proxy.decode, "never prefilled")
            for node in (prefill, decode):
                node.wait_until_cache_is_free()
            assert not waiting.done()
            waiting.result()
        with closing(prefill.child), failing(decode, "did not answer: timed out"):
            for process in prefill.child.processes():
                process.suspend()
            proxy.decode("stalled")
        with failing(decode, "Connection refused"):
            proxy.decode("killed")
        decode.wait_until_cache_is_free()


def test_the_layerwise_connector(target):
    options = small(target, "qwen3_next", cache_tokens=8192)
    with (
        both_nodes(target, "MooncakeLayerwiseConnector", options, options) as (prefill, decode),
        layerwise_proxy(prefill.url, decode.url) as server,
    ):
        proxy = behind(server.url, decode)
        with without_prefills(decode):
            for api in map(proxy.endpoint, ("chat", "completions")):
                words = random_prompt(200, api.interface)
                check(proxy, api.prompt(words), api.complete(words, Sampling(8, logprobs=3)))
        assert_odd_requests_are_served(proxy)
        prefill.wait_until_cache_is_free()
        prefill.child.close()
        with failing(decode, "answered with the status 502"):
            proxy.endpoint("completions").complete(random_prompt(50, "killed"), Sampling(8))
        decode.wait_until_cache_is_free()
