"""Two servers, behind SGLang's router and with all that can go wrong between them."""

import random
import time
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from shutil import copytree

import psutil
import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.running.processes import Child, EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.disaggregation.nodes import MARKS, Nodes, post, small
from tests.engines.sglang_tests.driver import completion_of

pytestmark = [*MARKS, pytest.mark.on_host]
MEETING_SECONDS, SECONDS_TO_AN_ERROR = 12, 30
MOONCAKE = pytest.param(["--disaggregation-transfer-backend", "mooncake_tcp"], marks=pytest.mark.mooncake)


@pytest.fixture(scope="module", params=[[], MOONCAKE], ids=["tcp", "mooncake"])
def nodes(request, target):
    variables = {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": str(MEETING_SECONDS)}
    options = small(target, "qwen3_next", *request.param, environment=variables)
    with Nodes(target, options, options) as started:
        yield started


@contextmanager
def failing(reason):
    began = time.monotonic()
    with pytest.raises(EngineError, match=reason):
        yield
    assert time.monotonic() - began < SECONDS_TO_AN_ERROR


@contextmanager
def stalled(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def waiting_on_decode(nodes, name):
    """Returns the body and the call of a request for which the decode node has set pages aside."""
    body = nodes.body(random_prompt(200, name), rid=name)
    call = nodes.send(nodes.decode, body)
    nodes.decode.child.wait_for(nodes.decode.cache_in_use, "pages were set aside")
    return body, call


@pytest.mark.newest
def test_the_router_stands_in_front(target, nodes):
    port, router = free_port(), copy(nodes.decode)
    command = ["python", "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--prefill", nodes.prefill.url, str(nodes.port), "--decode", nodes.decode.url]
    router.url = f"http://127.0.0.1:{port}"
    router.client = router.client.with_options(base_url=f"{router.url}/v1")

    def serves():
        time.sleep(0.5)
        with suppress(OSError, EngineError):
            return post(router, "generate", {"input_ids": [5], "sampling_params": {"max_new_tokens": 2}})

    with closing(Child(command, target.environment(), is_engine=False)) as child:
        child.wait_for(serves, "the router answered", 90)
        with nodes.decode.observed.watch() as steps:
            for api in map(router.endpoint, ("chat", "completions")):
                words = random_prompt(200, api.interface)
                for completion in (*api.complete(words, Sampling(8)), api.stream(words, Sampling(8))):
                    compare.assert_greedy(api.model, api.prompt(words), completion, api.dtype)
    assert steps and not prefills(steps)
    nodes.assert_serve_and_end_idle()


def test_only_mooncake_listens_on_other_addresses_and_the_start_says_so(nodes):
    sockets = [each for process in nodes.prefill.child.processes() for each in process.net_connections()]
    hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    uses_mooncake = "mooncake_tcp" in nodes.prefill.options.server_arguments
    assert (hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}) != uses_mooncake, hosts
    assert ("listens on every interface" in nodes.prefill.child.output()) == uses_mooncake


def test_sampling_is_that_of_one_server(target, nodes):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    prompt, cases = (
        random_prompt(140, "sampled"),
        [
            Sampling(12, temperature=1.0, seed=7, logprobs=2),
            Sampling(12, temperature=1.5, top_k=20, top_p=0.9, seed=8),
            Sampling(24, frequency_penalty=1.5, repetition_penalty=1.4, min_tokens=4),
            Sampling(20, regex="(yes|no) [0-9]{3}"),
            Sampling(20, temperature=1.0, seed=9, json_schema=schema | {"additionalProperties": False}),
            Sampling(1),
        ],
    )
    first = nodes.answers([prompt], Sampling(1))[0][1].tokens
    cases.append(Sampling(8, stop_token_ids=first))
    with target.serve(nodes.for_prefill) as single:
        for sampling in cases:
            ((_, moved),), body = nodes.answers([prompt], sampling), nodes.body(prompt, sampling)
            with failing("Only a server with `--disaggregation-mode`"):
                post(single, "generate", body)
            plain = {name: value for name, value in body.items() if not name.startswith("bootstrap")}
            expected = completion_of(post(single, "generate", plain), sampling)
            assert replace(moved, logprobs=None) == replace(expected, logprobs=None), sampling
            for found, wanted in zip(moved.logprobs or [], expected.logprobs or [], strict=True):
                assert found == pytest.approx(wanted, abs=1e-3)


def test_after_a_load_with_cancellations_nothing_is_held(nodes):
    chance, answers = random.Random(0), []
    for round_ in range(4):
        prompts = [random_prompt(chance.choice([5, 70, 300]), f"load {round_} {n}") for n in range(10)]
        doomed = [
            nodes.body(prompt, Sampling(150), rid=f"{round_}-{n}") for n, prompt in enumerate(prompts[:4])
        ]
        calls = [nodes.send(node, body) for body in doomed for node in (nodes.prefill, nodes.decode)]
        kept = nodes.clients.submit(nodes.answers, prompts[4:])
        for body in doomed:
            time.sleep(chance.random() * 0.1)
            post(chance.choice([nodes.prefill, nodes.decode]), "abort_request", {"rid": body["rid"]})
        answers += kept.result()
        for call in calls:
            call.exception(SECONDS_TO_AN_ERROR * 2)
    nodes.check(answers)
    nodes.assert_serve_and_end_idle()


def test_a_cache_goes_only_to_the_request_in_its_room(nodes):
    body, call = waiting_on_decode(nodes, "roomed")
    with failing("different prompts"):
        post(nodes.prefill, "generate", body | {"input_ids": random_prompt(200, "another")})
    with failing("different prompts"):
        call.result()
    alone = [nodes.send(node, nodes.body([5, 6])) for node in (nodes.prefill, nodes.decode)]
    for call, reason in zip(alone, ("no decode node asked", "did not get this request"), strict=True):
        with failing(f"{reason}.* within {MEETING_SECONDS} seconds"):
            call.result()
    body = nodes.body(random_prompt(30, "twice"))
    twice = [nodes.send(nodes.decode, body) for _ in range(2)]
    time.sleep(1)
    post(nodes.prefill, "generate", body)
    assert sorted(call.exception() is None for call in twice) == [False, True]
    nodes.assert_serve_and_end_idle()


def test_a_request_that_cannot_work_ends_no_server(nodes):
    refused = {
        "no `bootstrap_host`": {"bootstrap_host": None},
        "`bootstrap_room` must be": {"bootstrap_room": 0},
        "from 1 to": {"bootstrap_room": -1},
        "is no port": {"bootstrap_port": 2**20},
        "does not pass `token_ids_logprob`": {"token_ids_logprob": [0]},
        "Connection refused": {"bootstrap_port": free_port()},
    }
    for reason, fields in refused.items():
        with failing(reason):
            post(nodes.decode, "generate", nodes.body([5, 6], **fields))
    nodes.assert_serve_and_end_idle()


def test_a_decode_node_that_stalls(nodes):
    body, call = waiting_on_decode(nodes, "stalled decode")
    with stalled(nodes.decode.child.processes()), failing("silent for 20 seconds"):
        post(nodes.prefill, "generate", body)
    nodes.prefill.wait_until_cache_is_free()
    with failing("No cache came"):
        call.result()
    nodes.assert_serve_and_end_idle()


def test_a_prefill_node_that_stalls_dies_and_restarts(nodes):
    _, call = waiting_on_decode(nodes, "stalled prefill")
    with stalled(processes := nodes.prefill.child.processes()), failing("silent for 20 seconds"):
        call.result()
    nodes.decode.wait_until_cache_is_free()
    _, call = waiting_on_decode(nodes, "killed prefill")
    for process in processes:
        process.kill()
    with failing("No cache came"):
        call.result()
    nodes.prefill = nodes.start("prefill")
    nodes.assert_serve_and_end_idle()


def test_a_fine_tune_takes_no_cache_of_its_base(nodes, tmp_path):
    from safetensors.torch import load_file, save_file

    file = Path(copytree(nodes.decode.model, tmp_path / "tuned"), "model.safetensors")
    weights = load_file(file)
    name = next(name for name in weights if name.endswith("k_proj.weight"))
    save_file(weights | {name: -weights[name]}, file, {"format": "pt"})
    tuned, body = nodes.start("decode", model=str(file.parent)), nodes.body(random_prompt(100, "tuned"))
    for call in [nodes.send(node, body) for node in (nodes.prefill, tuned)]:
        with failing("the nodes differ in their weights"):
            call.result()
    tuned.wait_until_cache_is_free()
