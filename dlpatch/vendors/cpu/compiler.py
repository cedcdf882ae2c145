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
from contextlib import suppress
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
LIBRARY_NAME = "_kernels.so"

# Never -ffast-math: the kernels round by adding and subtracting a constant, and keep NaN and infinity.
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-strict-aliasing")

# The compiler's flags for each feature, which is named as `HAS` in native/api.c asks the processor for it.
_FEATURES = {
    "avx2": "-mavx2 -mf16c",
    "fma": "-mfma",
    "avx512bw": "-mavx512f -mavx512bw",
    "avx512dq": "-mavx512dq",
    "avx512vl": "-mavx512vl",
    "avx512vnni": "-mavx512vnni",
    "avx512vbmi": "-mavx512vbmi",
    "avx512bf16": "-mavx512bf16",
    "ASIMDDP": "-march=armv8.2-a+dotprod",
}
_AVX512 = ("avx2", "fma", "avx512bw", "avx512dq", "avx512vl")
#: Each instruction set's features. The kernels are compiled once for each set, and the last that can run is
#: chosen. No set has to include an earlier one.
ISAS = {
    "portable": (),
    "neon_dotprod": ("ASIMDDP",),
    "avx2": ("avx2", "fma"),
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "avx512vnni"),
    "avx512_bf16": (*_AVX512, "avx512vnni", "avx512vbmi", "avx512bf16"),
}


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


def _isas(compiler: Sequence[str]) -> dict[str, list[str]]:
    """Returns the instruction sets that the compiler can build for its target, with their flags."""
    target = _call(*compiler, "-dM", "-E", "-xc", os.devnull)
    isas: dict[str, list[str]] = {"portable": []}
    if "__x86_64__" in target or ("__aarch64__" in target and "__linux__" in target):
        for isa, features in ISAS.items():
            flags = [flag for feature in features for flag in _FEATURES[feature].split()]
            with suppress(BuildFailed):
                _call(*compiler, "-Werror", *flags, "-E", "-xc", os.devnull)
                isas[isa] = flags
    return isas


def _condition(isa: str) -> str:
    return " && ".join(f"HAS({feature})" for feature in ISAS[isa]) or "true"


def sources_fingerprint() -> str:
    """Returns what the fingerprint of a library that was built from these sources starts with."""
    paths = Path(__file__), *sorted(SOURCES.rglob("*.[ch]"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def build(target: Path, extra_flags: Sequence[str] = ()) -> None:
    """Makes `target`, unless it is up to date. Processes that have the old one loaded are not disturbed."""
    # Imported late: every process that loads the vendor reads this file, and few compile.
    from concurrent.futures import ThreadPoolExecutor

    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *extra_flags]
    settings = repr((platform.machine(), compiler))
    fingerprint = sources_fingerprint() + hashlib.sha256(settings.encode()).hexdigest()
    if target.exists() and fingerprint.encode() in target.read_bytes():
        return
    isas = _isas(compiler)
    units = [("kernels.c", f"-DKERNELS=kernels_{isa}", *flags) for isa, flags in isas.items()]
    built = " ".join(f"ISA({isa}, {_condition(isa)})" for isa in isas)
    units += [("api.c", f'-DFINGERPRINT="{fingerprint}"', f"-DISAS={built}")]
    units += [("runtime/check.c",), ("runtime/team.c",)]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_unit(number: int) -> Path:
            (source, *flags), result = units[number], Path(folder, f"{number}.o")
            _call(*compiler, *flags, "-I", SOURCES, "-c", SOURCES / source, "-o", result)
            return result

        objects = list(pool.map(compile_unit, range(len(units))))
        fresh = target.with_name(f"{target.stem}-{os.getpid()}.so")
        _call(*compiler, "-shared", "-pthread", *objects, "-lm", "-o", fresh)
        fresh.replace(target)


if __name__ == "__main__":
    build(SOURCES.with_name(LIBRARY_NAME))
