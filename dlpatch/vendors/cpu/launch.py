"""Calls the native library. The layouts and numbers here are those of native/launch.h."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from dlpatch.errors import KernelError, VendorError
from dlpatch.vendors.cpu import library, openmp

__all__ = [
    "DTYPES",
    "FLOATS",
    "MAX_RANK",
    "Kernel",
    "Operands",
    "checked",
    "header",
    "recorder",
    "replay",
    "run",
]

Operands = Sequence[Tensor | None]


class Kernel(IntEnum):
    LINEAR = 0
    W8A8_LINEAR = 1
    W4A16_LINEAR = 2
    EXPERT_LINEAR = 3
    MIX_EXPERTS = 4
    MOE_ROUTING = 5
    RMS_NORM = 6
    ROTARY = 7
    GATED_ACTIVATION = 8
    CACHE_WRITE = 9
    PAGED_ATTENTION = 10
    VISION_ATTENTION = 11
    COPY = 12
    GATHER = 13
    ARITHMETIC = 14


FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = {
    dtype: code for code, dtype in enumerate((*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64), 1)
}
MAX_RANK = 4
_MAX_OPERANDS, _INTEGERS, _REALS = 9, 5, 2

_TENSORS = [
    struct.Struct(f"=Qii{rank}q{8 * (MAX_RANK - rank)}x{rank}q{8 * (MAX_RANK - rank)}x")
    for rank in range(MAX_RANK + 1)
]
_ABSENT = bytes(_TENSORS[0].size)
_HEADER = struct.Struct(f"=q{_INTEGERS}q{_REALS}d")
LAUNCH_BYTES = _HEADER.size + _MAX_OPERANDS * len(_ABSENT)

#: Is called with every launch while this thread captures a graph.
recorder: ContextVar[Callable[[bytes, Operands], None] | None] = ContextVar("recorder", default=None)


def header(kernel: Kernel, integers: Sequence[int] = (), reals: Sequence[float] = ()) -> bytes:
    """Returns the part of a launch that is known when its layer is built."""
    padded = *integers, *[0] * (_INTEGERS - len(integers)), *reals, *[0] * (_REALS - len(reals))
    return _HEADER.pack(kernel, *padded)


@cache
def _native() -> tuple[ctypes.CDLL, int]:
    native = library.load()
    if isinstance(native, library.Unavailable):
        raise VendorError(f"The cpu kernels cannot run: {native.reason}.")
    functions = native.functions
    for function in (functions.dlpatch_check, functions.dlpatch_run, functions.dlpatch_replay):
        function.restype = ctypes.c_char_p
    threading = [openmp.find(name) for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")]
    if all(threading):
        functions.dlpatch_use_openmp(*threading)
    return functions, library.ISAS.index(native.isa)


def _describe(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return _ABSENT
    shape = tensor.shape
    rank = len(shape)
    if not tensor.is_cpu or rank > MAX_RANK:
        raise KernelError(
            f"The cpu kernels take host tensors of up to {MAX_RANK} axes, "
            f"but this one is {list(shape)} on {tensor.device}."
        )
    return _TENSORS[rank].pack(
        tensor.data_ptr(), DTYPES.get(tensor.dtype, -1), rank, *shape, *tensor.stride()
    )


def _pack(settings: bytes, operands: Operands) -> bytes:
    return b"".join((settings, *map(_describe, operands))).ljust(LAUNCH_BYTES, b"\0")


def checked(settings: bytes, *operands: Tensor | None) -> bytes:
    """Checks a launch and returns it for `replay`, without running it."""
    launch = _pack(settings, operands)
    error = _native()[0].dlpatch_check(launch)
    if error:
        raise KernelError(error.decode())
    return launch


def run(settings: bytes, *operands: Tensor | None) -> None:
    """Runs one kernel on torch's threads. Raises `KernelError` if native/check.c refuses the operands."""
    functions, isa = _native()
    launch = _pack(settings, operands)
    error = functions.dlpatch_run(launch, isa, torch.get_num_threads())
    if error:
        raise KernelError(error.decode())
    record = recorder.get()
    if record is not None:
        record(launch, operands)


def replay(launches: bytes) -> None:
    """Runs recorded launches in one native call. Their tensors must still be alive."""
    functions, isa = _native()
    error = functions.dlpatch_replay(launches, len(launches) // LAUNCH_BYTES, isa, torch.get_num_threads())
    if error:
        raise KernelError(error.decode())
