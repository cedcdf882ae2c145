"""Nodes with other tensor and data parallelism, started as published commands start them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.disaggregation.nodes import ASK_FOR_CACHE, DECODE, PREFILL, as_node
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.36")]


def started(target, stack, nodes):
    """Replicas wait for each other, so they start at once."""
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(lambda options: stack.enter_context(target.serve(options)), nodes))


def replicas(options, count):
    """Each is a server of its own."""
    flags = ["--data-parallel-size", str(count), "--data-parallel-address", "127.0.0.1"]
    flags += ["--data-parallel-rpc-port", str(free_port())]
    return [
        replace(
            options, server_arguments=[*options.server_arguments, *flags, "--data-parallel-rank", str(rank)]
        )
        for rank in range(count)
    ]


@pytest.mark.parametrize("has_replicas", [PREFILL, DECODE])
def test_two_replicas_on_one_side_and_two_ranks_on_the_other(target, has_replicas):
    options, port = small(target, "qwen3_moe", expert_parallel=True), free_port()
    nodes = {role: as_node(options, role, kv_port=str(port)) for role in (PREFILL, DECODE)}
    with ExitStack() as stack:
        prefills, decodes = (
            started(target, stack, replicas(node, 2) if role == has_replicas else [replace(node, ranks=2)])
            for role, node in nodes.items()
        )

        def ask(number):
            prompt = random_prompt(20 + 70 * number, f"replica {number}")
            first, second = (side[number % len(side)].endpoint("completions") for side in (prefills, decodes))
            offer = first.create(prompt, Sampling(1), kv_transfer_params=ASK_FOR_CACHE).kv_transfer_params
            (answer,) = second.complete(prompt, Sampling(8, logprobs=3), kv_transfer_params=offer)
            return (prompt, answer), {port for _, port in offer["remote_ranks"][0]}

        with ThreadPoolExecutor(3) as clients:
            answers, ports = zip(ask(0), *clients.map(ask, range(1, 4)), strict=True)
        compare.assert_all_greedy(options.model, answers, decodes[0].dtype)
        assert set().union(*ports) == {port, port + 1}
        for decode in decodes:
            assert max(part.new for step in decode.observed.steps() for part in step if part.cached) == 1
            assert "prefills here" not in decode.child.output()
        for node in (*prefills, *decodes):
            node.wait_until_cache_is_free()
