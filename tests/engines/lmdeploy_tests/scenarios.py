"""What each patch is for, on the real engine. Each function raises unless it comes about."""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import threading
import time
from importlib.util import find_spec
from types import SimpleNamespace

import lmdeploy
import psutil
import pytest
import torch

import dlpatch
from tests.engines.harness.checks import compare
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint, quantised
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import driver, generation_config, outputs

PROMPT = random_prompt(20, "scenario")


def patches_in_force():
    return {patch.id for patch in dlpatch.status().patches if patch.state != "skipped"}


@contextlib.contextmanager
def started(model, cache_tokens=512, **options):
    engine = driver.start(Options(model, "float32", max_length=256, cache_tokens=cache_tokens, **options))
    yield engine
    driver.stop(engine)


def answer(engine, prompt=PROMPT, **sampling):
    return driver.generate(engine, [Request(prompt, Sampling(**sampling))])[0][0]


def generates(family="qwen2"):
    with started(checkpoint(family)) as engine:
        compare.assert_greedy(checkpoint(family), PROMPT, answer(engine, logprobs=3), "float32")
        agent = getattr(engine, "async_engine", engine).engine.executor.model_agent
        assert agent.cache_engine.gpu_cache[0][0].is_contiguous()


def deepseek_generates():
    generates("deepseek_v2")


def a_latent_cache_keeps_its_block_size():
    with started(checkpoint("deepseek_v3"), cache_tokens=2048) as engine:
        assert getattr(engine, "async_engine", engine).engine.cache_config.block_size == 128


def compiles_nothing():
    compiled = []

    def watch(function=None, **options):
        compiled.append(getattr(function, "__name__", None))
        return function or (lambda decorated: decorated)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(torch, "compile", watch)
        generates()
    assert "_rotary_embedding_fwd" not in compiled


def turbomind_is_not_tried():
    from lmdeploy.archs import autoget_backend

    records, handler = [], logging.Handler()
    handler.emit = records.append
    lmdeploy.utils.get_logger("lmdeploy").addHandler(handler)
    assert autoget_backend(checkpoint("qwen2")) == "pytorch" and not records


def command_line_takes_vendor_and_float32():
    from lmdeploy.cli.utils import ArgumentHelper

    parser = argparse.ArgumentParser()
    ArgumentHelper.device(parser)
    ArgumentHelper.dtype(parser)
    parser.parse_args(["--device", "cpu", "--dtype", "float32"])


def bfloat16_is_kept():
    assert lmdeploy.utils.is_bf16_supported(lmdeploy.PytorchEngineConfig().device_type)


def dlinfer_is_not_needed():
    lmdeploy.utils.try_import_deeplink("ascend")


def images_may_be_float32():
    from lmdeploy.vl.engine import _resolve_mm_feature_dtype

    assert _resolve_mm_feature_dtype(None, lmdeploy.PytorchEngineConfig(dtype="float32")) == torch.float32


def torchvision_imports():
    if find_spec("torchvision"):
        import torchvision.transforms.v2  # noqa: F401


def options_are_refused_by_name():
    from lmdeploy.messages import SpeculativeConfig
    from lmdeploy.pytorch.disagg.config import EngineRole

    def start(speculation=None, **options):
        config = lmdeploy.PytorchEngineConfig(**options)
        lmdeploy.pipeline(checkpoint("qwen2"), backend_config=config, speculative_config=speculation)

    for message, options in {
        "LoRA": {"adapters": {"a": "folder"}},
        "quantised KV cache": {"quant_policy": 8},
        "expert parallelism": {"ep": 2},
        "speculative decoding": {"speculation": SpeculativeConfig(method="eagle")},
        "disaggregation with several ranks": {"role": EngineRole.Prefill, "tp": 2},
        "Ray executor on cpu": {"distributed_executor_backend": "ray"},
        "needs 4096 devices": {"tp": 4096},
        "device_type='camb', but dlpatch drives the vendor 'cpu'": {"device_type": "camb"},
    }.items():
        with pytest.raises(dlpatch.DlpatchError, match=message):
            start(**options)


def awq_variants_are_refused_by_name():
    config, weights, *files = quantised.QUANTISED["awq"]()
    config["quantization_config"]["zero_point"] = False
    with pytest.raises(dlpatch.DlpatchError, match="without zero points"):
        driver.start(Options(custom_checkpoint("awq_symmetric", config, weights, *files), cache_tokens=512))


def a_missing_op_is_refused_by_name():
    config, weights = architectures.qwen3_moe()
    model = custom_checkpoint("fixed_groups", config | {"router_n_groups": 2}, weights)
    with pytest.raises(dlpatch.DlpatchError, match="router_n_groups"):
        driver.start(Options(model, cache_tokens=512))


def bad_tokens_leave_the_engine_running():
    with started(checkpoint("qwen2")) as engine:
        expected = answer(engine).tokens
        for prompt, sampling in (([5, 512], {}), ([-1], {}), (PROMPT, {"stop_token_ids": [9999]})):
            with pytest.raises(RuntimeError):
                answer(engine, prompt, **sampling)
            assert answer(engine).tokens == expected


def top_k_may_exceed_the_vocabulary():
    with started(checkpoint("qwen2")) as engine:
        drawn = [answer(engine, temperature=1.0, seed=1, top_k=k).tokens for k in (512, 100000)]
        assert drawn[0] == drawn[1]


def the_newest_token_is_penalised():
    """With so low a penalty, a token whose logit is positive wins again at once."""
    with started(checkpoint("qwen2")) as engine:
        first, second = answer(engine, max_tokens=2).tokens
        assert first != second
        rewarded = answer(engine, max_tokens=3, repetition_penalty=0.01).tokens
        assert set(rewarded[1:]) <= {rewarded[0], *PROMPT}
        assert driver.repetition_counts_prompt or rewarded == [first] * 3


def an_answer_comes_in_parts():
    with started(checkpoint("qwen2")) as engine:
        call = outputs(getattr(engine, "async_engine", engine), PROMPT, generation_config(Sampling(80)))
        parts = asyncio.run_coroutine_threadsafe(call, engine.internal_thread.loop).result()
        assert len(parts) > 4


def the_loading_thread_keeps_no_helpers():
    def threads_started_by_a_parallel_op():
        known = {thread.id for thread in psutil.Process().threads()}
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()
        return {thread.id for thread in psutil.Process().threads()} - known

    threads = torch.get_num_threads()
    threads_started_by_a_parallel_op()
    torch.set_num_threads(threads)
    with started(checkpoint("qwen2")) as engine:
        answer(engine)
        new = threads_started_by_a_parallel_op()
    torch.set_num_threads(threads)
    assert new


def torch_is_as_it_was():
    """In the user's code, before, while and after an engine runs."""

    def state():
        with pytest.raises((AssertionError, RuntimeError)) if no_gpu else contextlib.nullcontext():
            torch.zeros(1, device="cuda")
        return torch.cuda, torch.cuda.Stream, torch.cuda.synchronize, torch.zeros, torch.Tensor.cuda

    no_gpu = not torch.cuda.is_available()
    before = state()
    assert all("dlpatch" not in str(getattr(value, "__module__", "")) for value in before)
    with started(checkpoint("qwen2")) as engine:
        answer(engine)
        assert state() == before
    assert state() == before and torch.cuda.is_available() != no_gpu


def greedy_sampling_avoids_torchs_argmax():
    def refuse(*arguments, **options):
        raise SystemExit("torch's argmax ran")

    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor, SamplingInputs

    logits = torch.tensor([[0.0, 3.0, 3.0], [5.0, 1.0, 2.0]])
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(torch.Tensor, "argmax", refuse)
        assert FusedLogitsProcessor(SamplingInputs(max_top_k=1)).sampling(logits).tolist() == [1, 0]


def blocks_reserved_ahead_leave_the_window_whole():
    from lmdeploy.pytorch.paging.block_manager.window_block_manager import WindowBlockManager

    from tests.engines.harness.checks.scheduling import Capacity
    from tests.engines.lmdeploy_tests.scheduler_rig import Rig

    capacity = Capacity(block_size=16, cache_tokens=512, step_tokens=128, step_sequences=4)
    seq = Rig(capacity, prefix_caching=False).add(0, list(range(81)), max_tokens=50)
    blocks = WindowBlockManager(32, 0, window_size=48)
    blocks.allocate(seq, 16)
    seq.set_step(80)
    blocks.allocate(seq, 16)
    assert seq.num_ignored_history == 80 - 48


def the_vision_tower_takes_the_configs_activation():
    from lmdeploy.pytorch.models.qwen2_vl import VisionMlp

    config = SimpleNamespace(embed_dim=32, mlp_ratio=2, hidden_act="quick_gelu")
    x = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(VisionMlp(config, torch.float32, "cpu").act(x), x * (1.702 * x).sigmoid())


def the_engine_process_survives_its_handshake():
    """It must get as far as loading the model, though the manager has gone as soon as it was notified."""
    from lmdeploy.pytorch.engine.mp_engine.zmq_engine import ZMQMPEngine

    with multiprocessing.get_context("spawn").Manager() as manager:
        condition = manager.Condition()
        condition.notify = manager.shutdown
        with pytest.raises(dlpatch.DlpatchError, match="expert parallelism"):
            ZMQMPEngine._mp_proc({}, condition, checkpoint("qwen2"), lmdeploy.PytorchEngineConfig(ep=2))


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

        asyncio.run_coroutine_threadsafe(
            asyncio.wait_for(check(), 20), pipeline.internal_thread.loop
        ).result()


def a_rank_keeps_running_at_the_barrier():
    """The hang: rank 1 must run its forward pass before rank 0, inside a collective, can read message 32."""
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
    assert not any(thread.is_alive() for thread in threads)
