"""Compiles the native kernels. setup.py loads this file alone, so it imports nothing of dlpatch.

The result is a plain shared library. It needs neither Python's headers, nor torch, nor an OpenMP runtime.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
LIBRARY_NAME = "_kernels.so"

# Never -ffast-math: the kernels round by adding and subtracting a constant, and keep NaN and infinity.
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-strict-aliasing")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_X86_ISAS = {"avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": (*_AVX512, "-mavx512bf16")}


class BuildFailed(Exception):
    """There is no C compiler, or it rejected the sources."""


def _call(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildFailed(f"cannot run the C compiler {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BuildFailed(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def _isas(compiler: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The instruction sets of the compiler's target whose flags it knows."""
    isas: dict[str, tuple[str, ...]] = {"portable": ()}
    if "__x86_64__" in _call(*compiler, "-dM", "-E", "-xc", os.devnull):
        for isa, flags in _X86_ISAS.items():
            try:
                _call(*compiler, *flags, "-E", "-xc", os.devnull)
            except BuildFailed:
                break
            isas[isa] = flags
    return isas


def _fingerprint(settings: Sequence[str]) -> str:
    digest = hashlib.sha256(repr((platform.machine(), settings)).encode())
    for path in (Path(__file__), *sorted(SOURCES.glob("*.[ch]"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def build(target: Path, extra_flags: Sequence[str] = ()) -> None:
    """Makes `target`, unless it is up to date. Processes that have the old one loaded are not disturbed."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *extra_flags]
    fingerprint = _fingerprint(compiler)
    if target.exists() and fingerprint.encode() in target.read_bytes():
        return
    isas = _isas(compiler)
    units = [("kernels.c", f"-DKERNELS=kernels_{isa}", *flags) for isa, flags in isas.items()]
    units += [("api.c", f'-DFINGERPRINT="{fingerprint}"', *(f"-DBUILT_{isa}" for isa in isas))]
    units += [("check.c",), ("team.c",)]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_unit(number: int) -> Path:
            (source, *flags), result = units[number], Path(folder, f"{number}.o")
            _call(*compiler, *flags, "-c", SOURCES / source, "-o", result)
            return result

        objects = list(pool.map(compile_unit, range(len(units))))
        fresh = target.with_name(f"{target.stem}-{os.getpid()}.so")
        _call(*compiler, "-shared", "-pthread", *objects, "-lm", "-o", fresh)
        fresh.replace(target)


if __name__ == "__main__":
    build(SOURCES.with_name(LIBRARY_NAME))
