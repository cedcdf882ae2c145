"""The server's engine process, and the ranks of the `mp` executor."""

import asyncio
import contextlib
import multiprocessing
import threading
import time

import lmdeploy
import pytest

from dlpatch.errors import UnsupportedError
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Sampling
from tests.engines.lmdeploy_tests.driver import generation_config, outputs
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, on_loop, started


def the_engine_process_survives_its_handshake():
    """It must get as far as loading the model, though the manager has gone as soon as it was notified."""
    from lmdeploy.pytorch.engine.mp_engine.zmq_engine import ZMQMPEngine

    with multiprocessing.get_context("spawn").Manager() as manager:
        condition = manager.Condition()
        condition.notify = manager.shutdown
        with pytest.raises(UnsupportedError, match="needs 4096 devices"):
            ZMQMPEngine._mp_proc({}, condition, checkpoint("qwen2"), lmdeploy.PytorchEngineConfig(tp=4096))


def a_request_cancelled_as_it_starts_frees_its_cache():
    """The web framework cancels with a scope, which also cancels every later await of the task."""
    import anyio

    with started(checkpoint("qwen2"), engine_arguments={"enable_mp_engine": True}) as pipeline:
        server = pipeline.async_engine
        client, send = server.engine.rpc_client, server.engine.rpc_client._async_call_impl

        async def ask_and_leave():
            async def send_and_cancel(method, streaming, *args, **kwargs):
                if streaming:
                    scope.cancel()
                return await send(method, streaming, *args, **kwargs)

            with pytest.MonkeyPatch.context() as patched, contextlib.suppress(IndexError):  # it has no parts
                patched.setattr(client, "_async_call_impl", send_and_cancel)
                with anyio.CancelScope() as scope:
                    await outputs(server, PROMPT, generation_config(Sampling(50)))

        async def check():
            free = (await client.async_call("get_schedule_metrics")).free_blocks
            await ask_and_leave()
            await outputs(server, PROMPT, generation_config(Sampling(3)))
            while (await client.async_call("get_schedule_metrics")).free_blocks < free:
                await asyncio.sleep(0.1)

        on_loop(pipeline, check(), "the cache of the cancelled request was not freed")


def a_rank_keeps_running_at_the_barrier():
    """Rank 0 is inside a collective, and can read message 32 only after rank 1 has run its forward pass."""
    from lmdeploy.pytorch.engine.executor.mp_executor import NUM_SHARED_BLOCK, Notifier, SharedBuffer

    notifier = Notifier(2, multiprocessing.get_context("spawn"))
    sender = SharedBuffer(-1, notifier)

    def receiver(rank):
        own = object.__new__(Notifier)
        vars(own).update(vars(notifier))
        return SharedBuffer(rank, own, name=sender.name())

    ranks, collective = [receiver(0), receiver(1)], threading.Event()

    async def rank_1():
        for _ in range(NUM_SHARED_BLOCK - 1):
            await ranks[1].receive_async()
        asyncio.get_running_loop().call_later(2, collective.set)
        await ranks[1].receive_async()

    def rank_0():
        for _ in range(NUM_SHARED_BLOCK - 1):
            ranks[0].receive()
        collective.wait()
        ranks[0].receive()

    def send():
        for number in range(NUM_SHARED_BLOCK):
            sender.send(number)

    threads = [threading.Thread(target=t, daemon=True) for t in (send, rank_0, lambda: asyncio.run(rank_1()))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + 30
    for thread in threads:
        thread.join(deadline - time.monotonic())
    sender.shm.unlink()
    assert not any(thread.is_alive() for thread in threads), "the ranks hang at the barrier"


def the_health_monitor_stops_at_any_moment():
    from lmdeploy.serve.core.health import EngineHealthMonitor

    async def stop_after(turns):
        monitor = EngineHealthMonitor(pipeline.async_engine)
        monitor.start()
        for _ in range(turns):
            await asyncio.sleep(0)
        stopped, _ = await asyncio.wait([asyncio.create_task(monitor.stop())], timeout=5)
        assert stopped, "the monitor did not stop"

    with started(checkpoint("qwen2")) as pipeline:
        for turns in range(12):
            on_loop(pipeline, stop_after(turns))
