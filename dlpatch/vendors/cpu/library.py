"""Finds the native library and chooses its instruction set, without torch."""

from __future__ import annotations

import ctypes
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dlpatch import env
from dlpatch.errors import ConfigurationError

__all__ = ["ISAS", "PATH", "Library", "Unavailable", "load", "runnable_isas"]

PATH = Path(__file__).with_name("_kernels.so")
#: From slowest to fastest, numbered as in native/api.c.
ISAS = ("portable", "avx2", "avx512", "avx512_bf16")
#: As in native/launch.h. A library built from other sources is not used.
INTERFACE = 1


@dataclass(frozen=True)
class Library:
    """The loaded library, and the instruction set that its kernels use."""

    functions: ctypes.CDLL
    isa: str


@dataclass(frozen=True)
class Unavailable:
    """The reason why there are no native kernels."""

    reason: str


def runnable_isas(functions: ctypes.CDLL) -> list[str]:
    """Returns the instruction sets that were compiled and that this processor has."""
    return [isa for number, isa in enumerate(ISAS) if functions.dlpatch_can_run(number)]


def _open(path: Path) -> ctypes.CDLL | Unavailable:
    remedy = "install a C compiler, then install dlpatch again"
    if not path.exists():
        return Unavailable(f"the native kernels were not built; {remedy}")
    try:
        functions = ctypes.CDLL(str(path))
    except OSError as error:
        return Unavailable(f"the native kernels do not load ({error}); {remedy}")
    if functions.dlpatch_interface() != INTERFACE:
        return Unavailable(f"the native kernels were built from other sources; {remedy}")
    return functions


@cache
def load() -> Library | Unavailable:
    """Loads the library for the fastest instruction set, or for the one that DLPATCH_CPU_ISA names."""
    wanted = env.CPU_ISA.value()
    if wanted == "none":
        return Unavailable("DLPATCH_CPU_ISA is none")
    functions = _open(PATH)
    runnable = [] if isinstance(functions, Unavailable) else runnable_isas(functions)
    if wanted and wanted not in runnable:
        cause = functions.reason if isinstance(functions, Unavailable) else "this machine cannot run it"
        if wanted not in ISAS:
            cause = "there is no such instruction set"
        raise ConfigurationError(
            f"DLPATCH_CPU_ISA is {wanted}, but {cause}. "
            f"Unset it, or choose from: {', '.join([*runnable, 'none'])}."
        )
    if isinstance(functions, Unavailable):
        return functions
    if not wanted and runnable == ["portable"] and platform.machine() == "x86_64":
        return Unavailable("this processor has no AVX2 (DLPATCH_CPU_ISA=portable tries the portable kernels)")
    return Library(functions, wanted or runnable[-1])
