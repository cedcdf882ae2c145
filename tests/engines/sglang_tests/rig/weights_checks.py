"""The checks of patches/weights.py, and of sleep and new weights, in the form of `patch_checks`."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.engines.guarantees.weights import checkpoints
from tests.engines.harness.models import checkpoint
from tests.engines.sglang_tests.rig.bench import drain, submit
from tests.engines.sglang_tests.rig.patch_checks import fails_with


def load(scheduler, path, dtype="float32"):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import get_model

    return get_model(
        model_config=ModelConfig(path, dtype=dtype),
        load_config=scheduler.tp_worker.model_runner.load_config,
        device_config=DeviceConfig("cpu"),
    )


@fails_with("DID NOT RAISE")
def check_weights(scheduler):
    from dlpatch.errors import UnsupportedError

    # DeepSeek's loader works in threads.
    path = checkpoints.without("deepseek_v3", "model.layers.1.mlp.experts.9.down_proj.weight")
    with pytest.raises(UnsupportedError, match=r"parameters: \S+\.w2_weight\[9\]\. The answers"):
        load(scheduler, path)


@fails_with(r"does not use .*: lm_head\.weight")
def untie_own_head(scheduler):
    path = checkpoints.own_head()
    head = load_file(f"{path}/model.safetensors")["lm_head.weight"].float()
    assert torch.equal(load(scheduler, path).lm_head.weight[: len(head)], head)


@contextmanager
def _caches_released(scheduler):
    from sglang.srt.managers import io_struct

    drain(scheduler)
    scheduler._request_dispatcher(io_struct.ReleaseMemoryOccupationReqInput(tags=["kv_cache"]))
    try:
        yield
    finally:
        scheduler._request_dispatcher(io_struct.ResumeMemoryOccupationReqInput(tags=["kv_cache"]))
        drain(scheduler)


@fails_with("torch_memory_saver")
def no_saver_library(scheduler):
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    assert "torch_memory_saver" not in sys.modules
    with TorchMemorySaverAdapter.create(enable=True).region("weights"):
        pass


@fails_with("the cache is still there")
def save_memory(scheduler):
    from dlpatch.engines.sglang.layers.caches import caches_of

    caches = caches_of(scheduler.tp_worker.model_runner.model_config).tensors()
    with (
        mock.patch.object(scheduler, "weight_updater"),
        mock.patch.object(scheduler, "_request_dispatcher"),
        mock.patch.dict(vars(scheduler)),
        mock.patch.dict(vars(scheduler.tp_worker.model_runner.model)),
    ):
        scheduler.init_weight_updater()
        scheduler.init_request_dispatcher()
        with _caches_released(scheduler):
            assert not any(x.untyped_storage().nbytes() for x in caches), "the cache is still there"


@fails_with("DID NOT RAISE")
def refuse_while_asleep(scheduler):
    # `submit` looks for the request in the queue.
    with _caches_released(scheduler), mock.patch.object(scheduler, "ipc_channels") as channels:
        with pytest.raises(StopIteration):
            submit(scheduler, "early", [5, 6, 7], max_new_tokens=2)
        abort = channels.send_to_tokenizer.send_output.call_args.args[0]
    assert abort.rid == "early" and "asleep" in abort.finished_reason["message"]


@fails_with("requests are held")
def hold_no_requests(scheduler):
    from sglang.srt.managers import scheduler as module

    saving = SimpleNamespace(features=SimpleNamespace(enable_memory_saver=True))
    with mock.patch.object(module, "get_exec", lambda: saving), mock.patch.dict(vars(scheduler)):
        scheduler.maybe_init_kv_release_gate()
        assert scheduler.kv_release_gate is None, "requests are held"


def _second_updater(scheduler):
    """SGLang's own updater, for a second model that the checks may spoil."""
    from dataclasses import replace

    from sglang.srt.configs.model_config import ModelConfig

    from dlpatch.engines.shared import active
    from dlpatch.engines.shared.resources.sleep import Sleeper
    from dlpatch.engines.shared.weights.updates import LiveWeights

    model, context = load(scheduler, checkpoint("llama")), active.context()
    weights = vars(model)["dlpatch_live_weights"] = LiveWeights(model, context, Sleeper(context.device))
    updater = replace(
        scheduler.tp_worker.model_runner.weight_updater,
        model_config=ModelConfig(checkpoint("llama"), dtype="float32"),
        get_model=lambda: model,
        update_model_fields=lambda *args, **kwargs: None,
    )
    return updater, weights


@fails_with("the failure is not noted")
def note_failed_loads(scheduler):
    updater, weights = _second_updater(scheduler)
    assert not updater.load_weights_from_distributed([("model.norm.weight", torch.ones(3))])[0]
    assert weights.problem(), "the failure is not noted"


@fails_with("Succeeded to update")
def check_new_checkpoint(scheduler):
    updater, weights = _second_updater(scheduler)
    succeeded, message = updater.update_weights_from_disk(
        checkpoints.without("llama", "model.norm.weight"), "auto"
    )
    assert not succeeded and "model.norm.weight" in message and not weights.problem(), message


@fails_with("DID NOT RAISE")
def refuse_calls(scheduler):
    import asyncio

    from fastapi import HTTPException
    from sglang.srt.managers import io_struct
    from sglang.srt.managers.communicator import FanOutCommunicator

    call = io_struct.ExpertDistributionReq(action=io_struct.ExpertDistributionReqType.START_RECORD)
    with pytest.raises(HTTPException, match="does not record the experts"):
        asyncio.run(FanOutCommunicator.__call__(mock.AsyncMock(_mode="queueing"), call))
