"""The environments behind the Makefile. Rows come from tools/rows.toml."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from _dlpatch_entry import passive_import

# A plain import would ask for patches in every session.
passive_import()
from dlpatch.index.settings import read_settings  # noqa: E402
from dlpatch.releases.catalogue import load_matrix  # noqa: E402
from tools.rows import Row, load_rows  # noqa: E402

os.environ.update(read_settings().uv_environment())
# Only what is imported gets compiled, once.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("UV_COMPILE_BYTECODE", "0")

MATRIX = load_matrix()
TEST_TOOLS = ["hypothesis", "numpy", "psutil", "pytest", "pytest-timeout", "safetensors"]
ENGINE_TEST_TOOLS = [*TEST_TOOLS, "openai", "pillow"]
LINTERS = ["import-linter>=2.18", "mypy", "ruff"]

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "unit", "simulator", "test"]


def install_torch(session: nox.Session, *packages: str) -> None:
    session.install("--editable", ".", f"torch=={MATRIX.default_torch}", *packages)


def install_engine(session: nox.Session, request: str, *options: str) -> None:
    session.install("--editable", ".")
    session.run_install("dlpatch", "install", request, *options)


def run_row(session: nox.Session, row: Row, *selection: str) -> None:
    torch = ["--torch", row.torch] if row.torch else []
    install_engine(session, f"{row.engine}=={row.version}", "--vendor", row.vendor, *torch)
    session.install(*ENGINE_TEST_TOOLS, *row.test_packages)
    target = [
        "--engine",
        row.engine,
        "--vendor",
        row.vendor,
        *(["--simulate", "--chip", row.chip] if row.chip else []),
    ]
    session.run("pytest", "tests/engines", *target, *selection, *row.pytest_args, *session.posargs)


@nox.session(tags=["rest"])
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the rules between layers."""
    install_torch(session, *TEST_TOOLS, *LINTERS, "nox")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session(tags=["rest"])
def unit(session: nox.Session) -> None:
    """The tests that need no engine."""
    install_torch(session, *TEST_TOOLS, "build", "setuptools")
    session.run("pytest", "-m", "not long", *session.posargs)


@nox.session(tags=["rest"])
def simulator(session: nox.Session) -> None:
    """The Ascend kernels and simulator, on the real torch_npu. It breaks torch for other tests."""
    install_torch(session, *TEST_TOOLS, "pyyaml")
    session.install("--no-deps", f"torch_npu=={MATRIX.default_torch}")
    session.env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    session.run("pytest", "tests/vendors/ascend", *(session.posargs or ["-m", "not long"]))


@nox.session
def long(session: nox.Session) -> None:
    """The slow tests that need no engine."""
    install_torch(session, *TEST_TOOLS, "build", "setuptools")
    session.run("pytest", "-m", "long", *session.posargs)


@nox.session
@nox.parametrize(
    "row",
    [
        nox.param(row, id=row.name, tags=["cpu-rows" if row.vendor == "cpu" else "rest"])
        for row in load_rows()
        if row.in_make_test
    ],
)
def test(session: nox.Session, row: Row) -> None:
    """The short part of the engine suite."""
    run_row(session, row, "-m", "not long", *row.short_args)


@nox.session
@nox.parametrize("row", [nox.param(row, id=row.name) for row in load_rows()])
def matrix(session: nox.Session, row: Row) -> None:
    """The whole engine suite."""
    run_row(session, row)


@nox.session(venv_backend="none")
def demo(session: nox.Session) -> None:
    """Streams an answer from the engine named after `--`."""
    engine = (session.posargs[0] if session.posargs else "lmdeploy").strip().lower()
    if engine not in MATRIX.engines:
        session.error(f"unknown engine {engine!r}; choose from: {', '.join(MATRIX.engines)}")
    session.notify(f"answer({engine})")


@nox.session
@nox.parametrize("engine", [nox.param(name, id=name) for name in MATRIX.engines])
def answer(session: nox.Session, engine: str) -> None:
    """`demo`, in one engine's environment."""
    install_engine(session, engine)
    session.run("python", "examples/demo.py", engine)


@nox.session
def bench(session: nox.Session) -> None:
    """The serving benchmark. It makes an environment for each contender under build/bench."""
    install_torch(session, "gguf", "huggingface_hub", "psutil", "safetensors")
    session.run("python", "-m", "benchmarks.serving", *session.posargs)
