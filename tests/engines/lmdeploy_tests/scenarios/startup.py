"""Choosing the engine, the device and the dtype, and leaving torch as it is."""

import argparse
import contextlib
import logging
import os
from importlib.util import find_spec

import lmdeploy
import psutil
import pytest
import torch

from dlpatch.vendors import registry
from tests.engines.harness.models import checkpoint
from tests.engines.harness.running.torchvision import official_torchvision
from tests.engines.lmdeploy_tests.scenarios.engine import (
    answer,
    generates,
    started,
)
from tests.support.processes import python


def compiles_nothing():
    compiled = []

    def watch(function=None, **options):
        compiled.append(getattr(function, "__name__", None))
        return function or (lambda decorated: decorated)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(torch, "compile", watch)
        generates()
    assert "_rotary_embedding_fwd" not in compiled, "the rotary angles are compiled"


def turbomind_is_not_tried():
    from lmdeploy.archs import autoget_backend

    records, handler = [], logging.Handler()
    handler.emit = records.append
    lmdeploy.utils.get_logger("lmdeploy").addHandler(handler)
    assert autoget_backend(checkpoint("qwen2")) == "pytorch" and not records, "TurboMind was tried"


def command_line_takes_vendor_and_float32():
    from lmdeploy.cli.utils import ArgumentHelper

    parser = argparse.ArgumentParser()
    ArgumentHelper.device(parser)
    ArgumentHelper.dtype(parser)
    parser.parse_args(["--device", "cpu", "--dtype", "float32"])


def bfloat16_is_kept():
    assert lmdeploy.utils.is_bf16_supported(lmdeploy.PytorchEngineConfig().device_type), (
        "bfloat16 is not offered"
    )


def dlinfer_is_not_needed():
    lmdeploy.utils.try_import_deeplink(
        next(name for name in registry.BUILT_IN if "lmdeploy" in registry.load(name).rivals)
    )


def torchvision_imports():
    if find_spec("torchvision"):
        with official_torchvision() as folder:
            python("-c", "import dlpatch, lmdeploy, torchvision.transforms.v2", cwd=folder, **os.environ)


def the_loading_thread_keeps_no_openmp_workers():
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
    assert new, "the OpenMP workers of the loading thread were still alive"


def torch_is_as_it_was():
    """The user's code sees the same torch before, while and after an engine runs."""

    def state():
        with pytest.raises((AssertionError, RuntimeError)) if no_gpu else contextlib.nullcontext():
            torch.zeros(1, device="cuda")
        return torch.cuda, torch.cuda.Stream, torch.cuda.synchronize, torch.zeros, torch.Tensor.cuda

    no_gpu = not torch.cuda.is_available()
    at_first = state()
    assert all("dlpatch" not in str(getattr(value, "__module__", "")) for value in at_first)
    with started(checkpoint("qwen2")) as engine:
        answer(engine)
        assert state() == at_first
    assert state() == at_first and torch.cuda.is_available() != no_gpu
