"""Times the check of a vLLM release and its install: python benchmarks/check.py [--uv] [VERSION]

Both start with empty caches and use the configured index. The install is the smallest that can run:
`dlpatch install`, with a CPU torch where the index has one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
REPEATS = 5


def seconds(*command: object, cache: Path) -> float:
    variables = {"XDG_CACHE_HOME": str(cache), "PIP_CACHE_DIR": str(cache), "UV_CACHE_DIR": str(cache / "uv")}
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", default="0.35.0")
    parser.add_argument("--uv", action="store_true", help="install with uv instead of pip")
    options = parser.parse_args()
    release = f"vllm=={options.version}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        python, setup = folder / "env/bin/python", folder / "setup"
        if options.uv:
            seconds("uv", "venv", "--python", sys.executable, folder / "env", cache=setup)
            seconds("uv", "pip", "install", "--compile-bytecode", "--python", python, ROOT, cache=setup)
        else:
            seconds(sys.executable, "-m", "venv", folder / "env", cache=setup)
            seconds(python, "-m", "pip", "install", ROOT, cache=setup)
        dlpatch = python.with_name("dlpatch")
        cold = [seconds(dlpatch, "check", release, cache=folder / f"cache{i}") for i in range(REPEATS)]
        warm = [seconds(dlpatch, "check", release, cache=folder / "cache0") for _ in range(REPEATS)]
        install = seconds(dlpatch, "install", release, "--vendor", "cpu", cache=folder / "install")
    print(f"install {release} with {'uv' if options.uv else 'pip'}: {install:.1f} s")
    print(f"check, empty cache: {summary(cold)}  1/{install / statistics.median(cold):.0f} of the install")
    print(f"check, warm cache:  {summary(warm)}")


if __name__ == "__main__":
    main()
