"""Prefill and decode nodes with several ranks, recurrent states, Ray and Mooncake."""

import time
from dataclasses import replace
from pathlib import Path
from shutil import copytree

import openai
import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running import ray_cluster
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.cluster import cluster
from tests.engines.lmdeploy_tests.disaggregation.test_nodes import (
    SECONDS_TO_AN_ERROR,
    assert_disaggregated,
    assert_idle,
    assert_survives_cancellations,
    options,
)
from tests.engines.lmdeploy_tests.driver import before

pytestmark = [pytest.mark.long, pytest.mark.skipif(before("0.18"), reason="needs lmdeploy 0.18")]


@pytest.fixture(scope="module")
def running(target, tmp_path_factory):
    with cluster(target, options(target, "qwen3_next", ranks=2), tmp_path_factory.mktemp("ranks")) as started:
        yield started


@pytest.fixture
def nodes(running):
    yield running
    print(running.output())


def prefilled(nodes, words):
    """Asks the prefill node as the proxy does, and returns what the proxy would tell the decode node."""
    node = nodes.nodes["Prefill"]
    answer = node.endpoint("completions").create(words, Sampling(1), with_cache=True, preserve_cache=True)
    source = {"protocol": 1, "remote_engine_id": node.url, "remote_session_id": int(answer.id)}
    return source | {"remote_token_id": 0, "remote_block_ids": []}


def assert_recomputed(nodes, words, migration, reason):
    node, began = nodes.nodes["Decode"], time.monotonic()
    logged = len(node.child.output())
    with node.observed.watch() as steps:
        (completion,) = node.endpoint("completions").complete(words, Sampling(8), migration_request=migration)
    assert time.monotonic() - began < SECONDS_TO_AN_ERROR
    assert prefills(steps) and reason in node.child.output()[logged:]
    compare.assert_greedy(node.model, words, completion, node.dtype)


def test_caches_and_states_move_between_two_ranks_each(nodes):
    # Around the ends of a block and of a chunk, without the last token too.
    assert_disaggregated(nodes, "completions", lengths=(2, 64, 65, 129, 300))
    assert_disaggregated(nodes, "chat", lengths=[25])
    api, word = nodes.proxy.endpoint("completions"), random_prompt(1, "alone")
    compare.assert_greedy(api.model, word, api.complete(word, Sampling(8))[0], api.dtype)
    assert_idle(nodes)


@pytest.mark.on_host
def test_after_a_load_with_cancellations_nothing_is_held(nodes):
    assert_survives_cancellations(nodes, 32)
    assert_disaggregated(nodes, "completions", lengths=[25])


@pytest.mark.on_host
def test_another_prompts_cache_and_a_stalled_rank_lead_to_a_recomputation(nodes):
    assert_disaggregated(nodes, "completions", lengths=[5])
    words, other = (random_prompt(100, name) for name in ("asked", "another"))
    assert_recomputed(nodes, words, prefilled(nodes, other), "holds no cache for this prompt")
    assert_idle(nodes)
    migration, rank = prefilled(nodes, words), max(nodes.nodes["Prefill"].observed.ranks())
    (process,) = [each for each in nodes.nodes["Prefill"].child.processes() if each.pid == rank]
    process.suspend()
    try:
        assert_recomputed(nodes, words, migration, "silent for 20 seconds")
    finally:
        process.resume()
    assert_disaggregated(nodes, "completions", lengths=[25])
    assert_idle(nodes)


@pytest.mark.on_host
@pytest.mark.parametrize("role", ["Prefill", "Decode"])
def test_a_stalled_node_gives_an_error_and_then_serves_again(nodes, role):
    assert_disaggregated(nodes, "completions", lengths=[5])
    processes, began = nodes.nodes[role].child.processes(), time.monotonic()
    for process in processes:
        process.suspend()
    try:
        with pytest.raises(openai.APIError, match="has stalled"):
            nodes.proxy.endpoint("chat").stream(random_prompt(30, "stalled"), Sampling(8))
    finally:
        for process in processes:
            process.resume()
    assert time.monotonic() - began < SECONDS_TO_AN_ERROR
    assert_disaggregated(nodes, "completions", lengths=[25])
    for node in nodes.nodes.values():
        node.wait_until_cache_is_free()
    assert_idle(nodes)


@pytest.mark.on_host
def test_a_fine_tune_is_refused_at_the_handshake(target, tmp_path):
    from safetensors.torch import load_file, save_file

    with cluster(target, options(target), tmp_path, roles=["Prefill"]) as nodes:
        file = Path(copytree(nodes.options.model, tmp_path / "tuned"), "model.safetensors")
        weights = load_file(file)
        name = next(name for name in weights if name.endswith("k_proj.weight"))
        save_file(weights | {name: -weights[name]}, file, {"format": "pt"})
        same_name = ["--model-name", nodes.options.model]
        nodes.options = replace(nodes.options, model=str(file.parent), server_arguments=same_name)
        nodes.start_nodes("Decode")
        began = time.monotonic()
        with pytest.raises(openai.InternalServerError, match="did not connect"):
            nodes.proxy.endpoint("completions").complete(random_prompt(9, "tuned"), Sampling(4))
        assert time.monotonic() - began < SECONDS_TO_AN_ERROR
        assert "the nodes differ in their weights" in nodes.nodes["Prefill"].child.output()


@pytest.mark.mooncake
def test_mooncake_carries_the_cache(target, tmp_path):
    named = options(target, "qwen3_next", server_arguments=["--migration-backend", "Mooncake"])
    with cluster(target, named, tmp_path) as nodes:
        assert_disaggregated(nodes, "completions")
        assert "listens on every interface" in nodes.nodes["Prefill"].child.output()
        assert_idle(nodes)


@pytest.mark.simulator
@pytest.mark.parametrize(("on_ray", "other"), [("Prefill", "Decode"), ("Decode", "Prefill")])
def test_ranks_that_ray_has_put_on_different_hosts(target, tmp_path, on_ray, other):
    # The hosts are network namespaces, which reach only each other.
    address = "0.0.0.0" if on_ray == "Prefill" else ray_cluster.HEAD
    both = options(target, ranks=2, environment={"DLPATCH_TRANSPORT_ADDRESS": address})
    with (
        ray_cluster.two_nodes(target, target.ray_resource) as variables,
        cluster(target, both, tmp_path, roles=[other]) as nodes,
    ):
        nodes.start_nodes(on_ray, LMDEPLOY_EXECUTOR_BACKEND="ray", **variables)
        assert_disaggregated(nodes, "completions")
        assert_idle(nodes)
