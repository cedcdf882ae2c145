"""What each patch of disaggregation is for, on the real engine and proxy classes."""

import asyncio
import contextvars
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from types import SimpleNamespace

import pytest
from lmdeploy.pytorch.disagg.config import EngineRole
from lmdeploy.pytorch.disagg.conn.protocol import MigrationProtocol, MigrationRequest
from lmdeploy.pytorch.disagg.conn.proxy_conn import PDConnectionPool
from lmdeploy.pytorch.disagg.messages import PDConnectionMessage

from dlpatch.engines.lmdeploy.disaggregation.proxy import NodeError
from tests.engines.harness.checks import reference
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.network import free_port
from tests.engines.lmdeploy_tests.driver import before, generation_config, outputs
from tests.engines.lmdeploy_tests.scenarios import PROMPT, started

PATIENCE = 30


def dead_node():
    return f"http://127.0.0.1:{free_port()}"


def on_loop(pipeline, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, pipeline.internal_thread.loop).result(PATIENCE)


def ask(pipeline, tokens, **fields):
    config = replace(generation_config(Sampling(tokens)), **fields)
    return on_loop(pipeline, outputs(getattr(pipeline, "async_engine", pipeline), PROMPT, config))


def a_prefill_is_held_for_a_limited_time():
    from dlpatch.engines.lmdeploy.disaggregation import connection

    with (
        pytest.MonkeyPatch.context() as patched,
        started(checkpoint("qwen2"), engine_arguments={"role": "Prefill"}) as pipeline,
    ):
        patched.setattr(connection, "HOLD_SECONDS", 3)
        blocks = getattr(pipeline, "async_engine", pipeline).engine.scheduler.block_manager
        free = blocks.get_num_free_gpu_blocks()
        ask(pipeline, 1, with_cache=True, preserve_cache=True)
        assert blocks.get_num_free_gpu_blocks() < free
        deadline = time.monotonic() + PATIENCE
        while blocks.get_num_free_gpu_blocks() < free:
            assert time.monotonic() < deadline, "the cache is still held"
            time.sleep(0.1)


def a_prefill_node_finishes_a_long_prompt():
    role = {"role": "Prefill"}
    with started(checkpoint("qwen2"), chunk_tokens=16, engine_arguments=role) as pipeline:
        assert list(ask(pipeline, 1)[0].token_ids) == reference.greedy(checkpoint("qwen2"), PROMPT, 1)


def a_node_drops_its_link():
    from lmdeploy.pytorch.disagg.conn.protocol import DistServeDropConnectionRequest
    from lmdeploy.pytorch.engine.mp_engine.base_worker import EngineWorkerBase

    with started(checkpoint("qwen2"), engine_arguments={"role": "Decode"}) as pipeline:
        worker = SimpleNamespace(engine=getattr(pipeline, "async_engine", pipeline).engine)
        request = DistServeDropConnectionRequest(engine_id="decode", remote_engine_id="prefill")
        assert EngineWorkerBase.p2p_drop_connect(worker, request) == {"success": True}


def from_a_dead_node():
    return MigrationRequest(
        protocol=MigrationProtocol.TCP,
        remote_engine_id=dead_node(),
        remote_session_id=1,
        remote_token_id=7,
        remote_block_ids=[1, 2],
    )


def a_transfer_waits_for_the_steps_already_sent():
    """Such a step may write to a block that has been freed since, and that the transfer now fills."""
    with (
        started(checkpoint("qwen2"), engine_arguments={"role": "Decode"}) as pipeline,
        ThreadPoolExecutor(2) as clients,
    ):
        engine = getattr(pipeline, "async_engine", pipeline).engine
        agent, fetch = engine.executor.model_agent, engine.engine_conn.fetch
        name = "_async_step_background" if before("0.12") else "_async_step"
        step, held, allowed, fetched = getattr(agent, name), Event(), Event(), Event()

        async def held_step(**inputs):
            held.set()
            while not allowed.is_set():
                await asyncio.sleep(0.01)
            await step(**inputs)

        async def noted_fetch(seq):
            fetched.set()
            await fetch(seq)

        setattr(agent, name, held_step)
        engine.engine_conn.fetch = noted_fetch
        first = clients.submit(ask, pipeline, 3)
        assert held.wait(PATIENCE)
        second = clients.submit(ask, pipeline, 3, migration_request=from_a_dead_node())
        was_early = fetched.wait(2)
        allowed.set()
        assert first.result() and second.result() and fetched.is_set()
        assert not was_early


def a_failed_transfer_prefills_on_the_decode_node():
    migration = from_a_dead_node()
    expected = reference.greedy(checkpoint("qwen2"), PROMPT, 3)
    with started(checkpoint("qwen2"), engine_arguments={"role": "Decode"}) as pipeline:
        engine = getattr(pipeline, "async_engine", pipeline).engine

        async def as_after_a_cancelled_request():
            engine.migration_event.set()

        for _ in range(2):
            parts = ask(pipeline, 3, migration_request=migration)
            assert [token for part in parts for token in part.token_ids or ()] == expected
            on_loop(pipeline, as_after_a_cancelled_request())


def ids_name_the_session():
    from lmdeploy.serve.managers.session_manager import SessionManager
    from lmdeploy.serve.openai import protocol

    from dlpatch.engines.lmdeploy.disaggregation import responses

    def handle_request():
        session = SessionManager().get(41)
        for kind in (protocol.ChatCompletionResponse, protocol.CompletionResponse):
            response = kind(id="chatcmpl-1", model="a", choices=[], usage=protocol.UsageInfo())
            assert response.model_dump()["id"] == str(session.session_id)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(responses.node, "is_prefill", True)
        contextvars.Context().run(handle_request)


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
    """In a thread, which leaves this one's event loop to the engines."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, asyncio.wait_for(coroutine, PATIENCE)).result()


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
    assert "did not answer" in json.loads(line.removeprefix(b"data: "))["error"]["message"]


def failed_handshakes_all_end():
    async def meet():
        pool = PDConnectionPool()
        link = PDConnectionMessage(p_url=dead_node(), d_url=dead_node(), protocol=MigrationProtocol.TCP)
        errors = await asyncio.gather(*(pool.connect(link) for _ in range(3)), return_exceptions=True)
        await pool.conn_sess.close()
        return errors

    assert [failure.error["code"] for failure in run(meet())] == [502] * 3


def a_prefill_node_takes_its_links_with_it():
    pool = PDConnectionPool()
    pool.reg_instance(EngineRole.Prefill, "prefill")
    pool.pool["prefill", "decode"] = pool.pool["other", "decode"] = object()
    pool.dereg_instance("prefill")
    assert list(pool.pool) == [("other", "decode")]
