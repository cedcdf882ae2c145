"""Finds the native library and chooses its instruction set, without torch."""

from __future__ import annotations

import ctypes
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dlpatch import env
from dlpatch.errors import ConfigurationError
from dlpatch.vendors.cpu import compiler

__all__ = ["PATH", "Library", "Unavailable", "built_isas", "load", "runnable_isas", "text"]

PATH = Path(__file__).with_name(compiler.LIBRARY_NAME)


@dataclass(frozen=True)
class Library:
    """The loaded library, and the instruction set that its kernels use."""

    functions: ctypes.CDLL
    isa: str


@dataclass(frozen=True)
class Unavailable:
    """The reason why there are no native kernels."""

    reason: str


def text(functions: ctypes.CDLL, name: str) -> str:
    """Returns the string that the library's function of that name gives."""
    function = functions[name]
    function.restype = ctypes.c_char_p
    return str(function().decode())


def built_isas(functions: ctypes.CDLL) -> list[str]:
    """Returns the instruction sets that were compiled, by their numbers, from slowest to fastest."""
    return text(functions, "dlpatch_isas").split()


def runnable_isas(functions: ctypes.CDLL) -> list[str]:
    """Returns the instruction sets that were compiled and that this processor has."""
    return [isa for number, isa in enumerate(built_isas(functions)) if functions.dlpatch_can_run(number)]


def _open(path: Path) -> ctypes.CDLL | Unavailable:
    remedy = "install a C compiler, then install dlpatch again"
    if not path.exists():
        return Unavailable(f"the native kernels were not built; {remedy}")
    try:
        functions = ctypes.CDLL(str(path))
        fingerprint = text(functions, "dlpatch_built_from")
    except (OSError, AttributeError) as error:
        return Unavailable(f"the native kernels do not load ({error}); {remedy}")
    if not fingerprint.startswith(compiler.sources_fingerprint()):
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
        if wanted not in compiler.ISAS:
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
