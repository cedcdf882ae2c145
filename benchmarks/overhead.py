"""Times `import dlpatch` against `logging` and `dataclasses`, and a wrapped call against wrapt's.

Run it on an idle machine: python benchmarks/overhead.py
"""

from __future__ import annotations

import argparse
import compileall
import importlib
import importlib.util
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

ENGINE = """
def function(x, y=1):
    return x

class Layer:
    def method(self, x, y=1):
        return x
"""
PACK = """
import dlpatch

pack = dlpatch.Pack("overhead", engine="overhead_engine")

@pack.wrap("overhead_engine:function", reason="To be timed.")
@pack.wrap("overhead_engine:Layer.method", reason="To be timed.")
def pass_on(original, *args, **kwargs):
    return original(*args, **kwargs)
"""


def interpreter_seconds(code: str) -> float:
    """Returns the CPU time of a fresh interpreter that runs the code."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", code], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report(name: str, ours: list[float], peer: list[float], unit: str, aim: str) -> None:
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, peer, strict=True)], n=4)
    times = f"{statistics.median(ours):7.1f} {unit} beside {statistics.median(peer):7.1f} {unit}"
    print(f"{name:<44}{times}   ratio {ratio:.2f} (quartiles {low:.2f} to {high:.2f}; aim: {aim})")


def measure_import(rounds: int) -> None:
    spec = importlib.util.find_spec("dlpatch")
    assert spec is not None and spec.origin is not None, "dlpatch is not installed"
    # The standard library has its bytecode, and so has an installed dlpatch.
    compileall.compile_dir(Path(spec.origin).parent, quiet=1)
    codes = ("import dlpatch", "import logging, dataclasses")
    ours, peer = zip(
        *([1e3 * interpreter_seconds(code) for code in codes] for _ in range(rounds)), strict=True
    )
    report("import, beside logging and dataclasses", list(ours), list(peer), "ms", "at most 2")


def pass_on(wrapped: Callable[..., Any], instance: object, args: Any, kwargs: Any) -> Any:
    return wrapped(*args, **kwargs)


def measure_calls(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sources = {"overhead_pack": PACK, "overhead_engine": ENGINE, "overhead_peer": ENGINE}
        for name, source in sources.items():
            Path(folder, f"{name}.py").write_text(source)
        sys.path.insert(0, folder)
        _, ours, peer = map(importlib.import_module, sources)
    assert hasattr(ours.function, "__wrapped__"), "the patch was not applied"
    for name in ("function", "Layer.method"):
        wrapt.wrap_function_wrapper(peer, name, pass_on)
    calls = {
        "function": "function(1)",
        "function with a keyword": "function(1, y=2)",
        "method": "layer.method(1)",
    }
    for name, call in calls.items():
        timers = [timeit.Timer(call, globals={**vars(m), "layer": m.Layer()}) for m in (ours, peer)]
        times = [[1e9 * min(timer.repeat(5, 2000)) / 2000 for timer in timers] for _ in range(rounds)]
        mine, theirs = zip(*times, strict=True)
        report(f"{name}, beside wrapt {wrapt.__version__}", list(mine), list(theirs), "ns", "under 0.5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="alternating pairs of runs (default: 40)")
    rounds = max(2, parser.parse_args().rounds)
    os.environ.setdefault("DLPATCH_VENDOR", "none")
    measure_import(rounds)
    measure_calls(rounds)


if __name__ == "__main__":
    main()
