"""Two servers, behind vLLM's router and with all that can go wrong between them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from shutil import copytree

import openai
import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.disaggregation.nodes import (
    ASK_FOR_CACHE,
    DECODE,
    PREFILL,
    as_node,
    assert_serves,
    router,
)
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, pytest.mark.on_host, since("0.36")]
HOLD_SECONDS, SECONDS_TO_AN_ERROR = 8, 30
TRANSPORTS = ["DlpatchConnector", pytest.param("MooncakeConnectorV1", marks=pytest.mark.mooncake)]


class Nodes:
    def __init__(self, target, connector, stack):
        self._target, self._connector, self._stack = target, connector, stack
        self.options = small(target, "qwen3_next", cache_tokens=8192)
        self.prefill, self.decode = self.start(PREFILL, kv_port=str(free_port())), self.start(DECODE)

    def start(self, role, model=None, **settings):
        # Published commands also give the sizes of both nodes.
        extra = {"hold_seconds": HOLD_SECONDS, "prefill": {"tp_size": 8}}
        options = replace(self.options, model=model or self.options.model)
        options = as_node(options, role, self._connector, kv_connector_extra_config=extra, **settings)
        return self._stack.enter_context(self._target.serve(options))

    def offer(self, prompt, prefill=None):
        api = (prefill or self.prefill).endpoint("completions")
        return api.create(prompt, Sampling(1), kv_transfer_params=ASK_FOR_CACHE).kv_transfer_params

    def answer(self, prompt, offer, decode=None):
        api = (decode or self.decode).endpoint("completions")
        return prompt, api.complete(prompt, Sampling(8, logprobs=3), kv_transfer_params=offer)[0]

    def check(self, answers):
        compare.assert_all_greedy(self.decode.model, answers, self.decode.dtype)

    def assert_serve_and_end_idle(self):
        prompt = random_prompt(150, f"again {time.time()}")
        with self.decode.observed.watch() as steps:
            self.check([self.answer(prompt, self.offer(prompt))])
        assert not prefills(steps)
        for node in (self.prefill, self.decode):
            node.wait_until_cache_is_free()

    @contextmanager
    def failing(self, reason):
        began, logged = time.monotonic(), len(self.decode.child.output())
        with pytest.raises(openai.InternalServerError, match="No cache came from the prefill node"):
            yield
        assert time.monotonic() - began < SECONDS_TO_AN_ERROR
        assert reason in self.decode.child.output()[logged:]


@pytest.fixture(scope="module", params=TRANSPORTS)
def nodes(request, target):
    with ExitStack() as stack:
        yield Nodes(target, request.param, stack)


@pytest.mark.newest
def test_the_router_stands_in_front(target, nodes):
    with router(target, nodes.prefill, nodes.decode) as proxy:
        assert_serves(proxy, nodes.decode)
    nodes.assert_serve_and_end_idle()


def test_the_start_names_what_has_no_effect_and_what_listens_widely(nodes):
    assert "have no effect: `prefill`" in (output := nodes.prefill.child.output())
    assert ("listens on every interface" in output) == ("Mooncake" in str(nodes.prefill.options))


def test_after_a_load_with_cancellations_nothing_is_held(nodes):
    def ask(number):
        prompt = random_prompt(random.Random(number).choice([5, 70, 300]), f"load {number % 16}")
        offer = nodes.offer(prompt)
        if number % 4:
            return nodes.answer(prompt, offer)
        api = nodes.decode.endpoint("completions")
        api.create(prompt, Sampling(150), stream=True, kv_transfer_params=offer).close()
        return None

    with ThreadPoolExecutor(6) as clients:
        nodes.check(list(filter(None, clients.map(ask, range(32)))))
    nodes.assert_serve_and_end_idle()


def test_an_offer_serves_once_and_only_its_own_prompt(nodes):
    prompt, other = (random_prompt(40, name) for name in ("offered", "another"))
    with nodes.failing("computed another prompt"):
        nodes.answer(other, nodes.offer(prompt))
    with nodes.failing("does not hold this cache"):
        nodes.answer(prompt, nodes.offer(prompt) | {"remote_secret": "guessed"})
    unused = nodes.offer(prompt)
    assert nodes.prefill.cache_in_use() or time.sleep(1) or nodes.prefill.cache_in_use()
    nodes.prefill.wait_until_cache_is_free()
    with nodes.failing(f"more than {HOLD_SECONDS} seconds"):
        nodes.answer(prompt, unused)
    nodes.assert_serve_and_end_idle()


def test_a_broken_offer_ends_no_server(nodes):
    prompt = random_prompt(30, "broken")
    broken = [
        {"remote_ranks": [[]]},
        {"remote_ranks": "x"},
        {"remote_num_tokens": 2**60},
        {"remote_serial": None},
    ]
    nodes.check([nodes.answer(prompt, nodes.offer(prompt) | changes) for changes in broken])
    for port in (free_port(), 2**40):
        with nodes.failing("No cache came"):
            prompt = random_prompt(30, f"port {port}")
            nodes.answer(prompt, nodes.offer(prompt) | {"remote_ranks": [[["127.0.0.1", port]]]})
    nodes.assert_serve_and_end_idle()


def test_a_node_that_stalls_dies_and_restarts(nodes):
    stalled, killed, restarted = prompts = [random_prompt(50, name) for name in ("stall", "kill", "restart")]
    offers, processes = [nodes.offer(prompt) for prompt in prompts], nodes.prefill.child.processes()
    for process in processes:
        process.suspend()
    with (
        closing(nodes.prefill.child),
        ThreadPoolExecutor(1) as client,
        nodes.failing("silent for 20 seconds"),
    ):
        waiting = client.submit(nodes.answer, stalled, offers[0])
        nodes.check([nodes.answer(random_prompt(9, "meanwhile"), None)])
        assert not waiting.done()
        waiting.result()
    with nodes.failing("Connection refused"):
        nodes.answer(killed, offers[1])
    nodes.prefill = nodes.start(PREFILL, kv_port=offers[2]["remote_ranks"][0][0][1])
    with nodes.failing("has restarted"):
        nodes.answer(restarted, offers[2])
    nodes.assert_serve_and_end_idle()


def test_a_fine_tune_takes_no_cache_of_its_base_and_may_compute_its_own(nodes, tmp_path):
    from safetensors.torch import load_file, save_file

    file = Path(copytree(nodes.decode.model, tmp_path / "tuned"), "model.safetensors")
    weights = load_file(file)
    name = next(name for name in weights if name.endswith("k_proj.weight"))
    save_file(weights | {name: -weights[name]}, file, {"format": "pt"})
    tuned = nodes.start(DECODE, str(file.parent), kv_load_failure_policy="recompute")
    prompt = random_prompt(100, "tuned")
    compare.assert_all_greedy(tuned.model, [nodes.answer(prompt, nodes.offer(prompt), tuned)], tuned.dtype)
    assert "the nodes differ in their weights" in tuned.child.output()
    tuned.wait_until_cache_is_free()
