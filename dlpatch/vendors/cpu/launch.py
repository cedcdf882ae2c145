"""Calls the native library. Its table of ops, native/runtime/op_table.h, names every operand and setting."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, cached_property

import torch
from torch import Tensor

from dlpatch.errors import KernelError, VendorError
from dlpatch.vendors.cpu import library, openmp

__all__ = ["DTYPES", "FLOATS", "MAX_RANK", "Kernel", "Operands", "recorder", "replay", "table"]

Operands = Mapping[str, Tensor | None]

# These three are as in native/runtime/launch.h.
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = {
    dtype: code for code, dtype in enumerate((*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64), 1)
}
MAX_RANK = 4

_TENSORS = [
    struct.Struct(f"=Qii{rank}q{8 * (MAX_RANK - rank)}x{rank}q{8 * (MAX_RANK - rank)}x")
    for rank in range(MAX_RANK + 1)
]
_ABSENT = bytes(_TENSORS[0].size)
_INTEGER, _REAL = struct.Struct("=q"), struct.Struct("=d")

#: Is called with every launch while this thread captures a graph.
recorder: ContextVar[Callable[[bytes, Operands], None] | None] = ContextVar("recorder", default=None)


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
    return functions, library.built_isas(functions).index(native.isa)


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


def table(name: str) -> list[str]:
    """Returns the lines of a table that native/api.c exports."""
    return library.text(_native()[0], f"dlpatch_{name}").splitlines()


@cache
def _ops() -> dict[str, dict[str, str]]:
    """Returns the kind of each member of each op. Both are in the library's order."""
    lines = (line.split(";") for line in table("ops"))
    return {op: dict(member.split(":") for member in members) for op, *members in lines}


def _encode(kind: str, value: float | str) -> bytes:
    if kind == "tensor":
        return _ABSENT
    if isinstance(value, str):
        return _INTEGER.pack(kind.lower().replace(",", " ").split().index(value))
    return (_REAL if kind == "real" else _INTEGER).pack(value)


class Kernel:
    """An op of the library with its settings. Operands that a call leaves out are absent."""

    def __init__(self, op: str, **settings: float | str) -> None:
        self.op = op
        self._settings = settings

    @cached_property
    def _template(self) -> tuple[list[bytes], dict[str, int]]:
        """Holds the parts of a launch without operands, and the place of each operand among them."""
        members = _ops().get(self.op)
        if members is None:
            raise KernelError(f"The cpu kernels have no op {self.op}.")
        if unknown := [name for name in self._settings if members.get(name, "tensor") == "tensor"]:
            raise KernelError(f"The cpu kernel {self.op} has no setting {unknown[0]}.")
        parts = [_INTEGER.pack(list(_ops()).index(self.op))]
        parts += [_encode(kind, self._settings.get(name, 0)) for name, kind in members.items()]
        return parts, {name: place for place, name in enumerate(members, 1) if members[name] == "tensor"}

    def _pack(self, operands: Operands) -> bytes:
        template, places = self._template
        parts = template.copy()
        for name, tensor in operands.items():
            if name not in places:
                raise KernelError(f"The cpu kernel {self.op} has no operand {name}.")
            parts[places[name]] = _describe(tensor)
        return b"".join(parts)

    def checked(self, **operands: Tensor | None) -> bytes:
        """Checks a launch and returns it for `replay`, without running it."""
        launch = self._pack(operands)
        error = _native()[0].dlpatch_check(launch)
        if error:
            raise KernelError(error.decode())
        return launch

    def run(self, **operands: Tensor | None) -> None:
        """Runs on torch's threads. Raises `KernelError` if native/runtime/check.c refuses the operands."""
        functions, isa = _native()
        launch = self._pack(operands)
        error = functions.dlpatch_run(launch, isa, torch.get_num_threads())
        if error:
            raise KernelError(error.decode())
        record = recorder.get()
        if record is not None:
            record(launch, operands)


def replay(launches: bytes, count: int) -> None:
    """Runs `count` recorded launches in one native call. Their tensors must still be alive."""
    functions, isa = _native()
    error = functions.dlpatch_replay(launches, count, isa, torch.get_num_threads())
    if error:
        raise KernelError(error.decode())
