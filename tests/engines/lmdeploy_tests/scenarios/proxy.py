"""lmdeploy's real proxy, with nodes that have died."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
from lmdeploy.pytorch.disagg.config import EngineRole
from lmdeploy.pytorch.disagg.conn.protocol import MigrationProtocol
from lmdeploy.pytorch.disagg.conn.proxy_conn import PDConnectionPool
from lmdeploy.pytorch.disagg.messages import PDConnectionMessage

from dlpatch.engines.lmdeploy.disaggregation.proxy import NodeError
from tests.engines.harness.running.network import free_port
from tests.engines.lmdeploy_tests.scenarios.engine import SECONDS_TO_WAIT, dead_node


def the_proxy_offers_tcp():
    from lmdeploy.cli.serve import SubCliServe

    SubCliServe.add_parser_proxy()
    SubCliServe.subparsers.choices["proxy"].parse_args(["--migration-protocol", "TCP"])


def manager_with(node):
    from lmdeploy.serve.proxy.proxy import NodeManager, Status

    manager = NodeManager(cache_status=False)
    manager.nodes[node] = Status(models=["a"])
    return manager


def run(coroutine):
    """Runs it in a thread, which leaves this thread's event loop to the engines."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, asyncio.wait_for(coroutine, SECONDS_TO_WAIT)).result()


def a_dead_node_is_an_error():
    manager = manager_with(node := dead_node())
    manager.pre_call(node)
    with pytest.raises(NodeError, match="did not answer"):
        run(manager.generate({}, node, "/v1/completions"))
    assert manager.nodes[node].unfinished == 0


def a_dead_node_is_an_error_in_a_stream():
    async def lines(node):
        return [line async for line in manager_with(node).stream_generate({}, node, "/v1/completions")]

    (line,) = run(lines(dead_node()))
    assert line.startswith(b"data: "), "clients would skip the line"
    assert "did not answer" in json.loads(line.removeprefix(b"data: "))["error"]["message"]


def failed_handshakes_all_end():
    async def meet():
        pool = PDConnectionPool()
        link = PDConnectionMessage(p_url=dead_node(), d_url=dead_node(), protocol=MigrationProtocol.TCP)
        errors = await asyncio.gather(*(pool.connect(link) for _ in range(3)), return_exceptions=True)
        await pool.conn_sess.close()
        return errors

    failures = run(meet())
    assert all(isinstance(failure, NodeError) for failure in failures), f"the handshakes ended in {failures}"
    assert [failure.error["code"] for failure in failures] == [502] * 3


def a_prefill_node_takes_its_links_with_it():
    pool = PDConnectionPool()
    pool.reg_instance(EngineRole.Prefill, "prefill")
    pool.pool["prefill", "decode"] = pool.pool["other", "decode"] = object()
    pool.dereg_instance("prefill")
    assert list(pool.pool) == [("other", "decode")], "the link has outlived its node"


@contextmanager
def proxy_with_a_dead_node(strategy, role):
    """Starts the proxy in a thread. Yields a client, and the proxy's record of its only node."""
    from lmdeploy.serve.proxy.proxy import Status, node_manager, proxy

    port = free_port()
    options = {"server_name": "127.0.0.1", "server_port": port, "serving_strategy": strategy}
    threading.Thread(target=proxy, kwargs=options | {"disable_cache_status": True}, daemon=True).start()
    node_manager.nodes = {dead_node(): (node := Status(role=role, models=["a"]))}
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
        # The retries wait for the proxy to listen.
        client.with_options(max_retries=10).models.list()
        yield client, node


def assert_bad_gateway(strategy, role):
    with (
        proxy_with_a_dead_node(strategy, role) as (client, node),
        pytest.raises(openai.InternalServerError) as failure,
    ):
        client.completions.create(model="a", prompt="b")
    assert failure.value.status_code == 502, "the proxy answered with a bare 500"
    assert "did not answer" in failure.value.body["message"]
    assert node.unfinished == 0


def a_client_gets_the_nodes_failure_as_an_openai_error():
    assert_bad_gateway("DistServe", EngineRole.Prefill)


def a_dead_hybrid_node_is_an_error():
    assert_bad_gateway("Hybrid", EngineRole.Hybrid)


def a_dead_hybrid_node_is_an_error_in_a_stream():
    with (
        proxy_with_a_dead_node("Hybrid", EngineRole.Hybrid) as (client, _),
        pytest.raises(openai.APIError, match="did not answer"),
    ):
        list(client.completions.create(model="a", prompt="b", stream=True))
