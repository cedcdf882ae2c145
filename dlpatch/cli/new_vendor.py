"""`dlpatch new-vendor` writes the package of a vendor whose device has a Triton backend."""

from __future__ import annotations

import argparse
import re
import shlex
import shutil
from pathlib import Path
from string import Template
from typing import Any

from dlpatch.errors import ConfigurationError
from dlpatch.vendors import registry

__all__ = ["add_parser"]

_DESCRIPTION = """\
Write a package for a device that has a torch module and a Triton backend: the vendor, its entry point, and
tests that run `verify` and the engine suite. The vendor gets the portable Triton kernels and decode graphs.
Example: dlpatch new-vendor acme"""
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_NAME = 32

_PROJECT = """\
[build-system]
requires = ["setuptools>=70.1"]
build-backend = "setuptools.build_meta"

[project]
name = "$distribution"
version = "0.1.0"
dependencies = ["dlpatch"]

[project.entry-points."dlpatch.vendors"]
$name = "${name}_vendor:vendor"

[tool.setuptools]
packages = ["${name}_vendor"]
"""
_VENDOR = '''\
"""The dlpatch vendor $name. Every process that uses dlpatch imports this, so it must not import torch."""

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.portable import TritonVendor


class ${title}Vendor(TritonVendor):
    name = "$name"
    # These three are guesses, by the names that most makers use.
    device_type = "$name"  # as in torch.device("$name") and torch.$name
    torch_module = "torch_$name"  # its import adds the device to torch; None if torch has it already
    graph_class = "${upper}Graph"  # the class in torch.$name that mirrors CUDAGraph; None if there is none

    def limits(self):
        return Limits(
            captures_graphs=self.graph_class is not None,
            shared_memory=64 * 1024,  # the bytes that one Triton program may use
            cores=64,  # the programs that run side by side
        )


vendor = ${title}Vendor()
'''
_TESTS = '''\
"""Checks the vendor on its device. The engine suite is in dlpatch's source, and not in its wheel."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def test_every_kernel_agrees_with_the_reference_and_graphs_replay():
    subprocess.run([sys.executable, "-m", "dlpatch", "verify", "--vendor", "$name"], check=True)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "lmdeploy"])
def test_the_engine_suite(engine):
    if find_spec(engine) is None:
        pytest.skip(f"To test it, run: dlpatch install {engine} --vendor $name")
    checkout = Path(os.environ.get("CHECKOUT") or Path(find_spec("dlpatch").origin).parents[1])
    assert (checkout / "tests" / "engines").is_dir(), "Set CHECKOUT to the folder of dlpatch's source."
    suite = "tests/engines", "--engine", engine, "--vendor", "$name", "-m", "not long"
    subprocess.run([sys.executable, "-m", "pytest", *suite], cwd=checkout, check=True)
'''
_FILES = {"pyproject.toml": _PROJECT, "${name}_vendor/__init__.py": _VENDOR, "tests/test_vendor.py": _TESTS}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "new-vendor", help="write the package of a vendor whose device has Triton", description=_DESCRIPTION
    )
    parser.add_argument("name", metavar="NAME", help="what users will give as --vendor")
    parser.add_argument("--folder", type=Path, help="the folder to make; default: NAME_vendor")
    parser.set_defaults(handler=_new_vendor)


def _new_vendor(options: argparse.Namespace) -> int:
    name = _checked(options.name)
    folder = options.folder or Path(f"{name}_vendor")
    words = {
        "name": name,
        "distribution": f"{name.replace('_', '-')}-vendor",
        "title": name.title().replace("_", ""),
        "upper": name.upper(),
    }
    files = {
        Template(path).substitute(words): Template(text).substitute(words) for path, text in _FILES.items()
    }
    _write(folder, files)
    # Without a slash, pip would look the name up on its index.
    quoted = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    print(
        f"Wrote {folder}. Correct the names and limits in {folder / f'{name}_vendor/__init__.py'}, then run:"
    )
    print(f"  pip install -e {quoted}\n  dlpatch verify --vendor {name}")
    print(f"  dlpatch install vllm --vendor {name}\n  pytest {quoted}")
    return 0


def _checked(given: str) -> str:
    name = given.strip().lower()
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ConfigurationError(
            f"{given!r} cannot name a vendor. Use at most {_LONGEST_NAME} letters from a to z, digits and "
            "single underscores between them, and begin with a letter."
        )
    if name in (*registry.names(), registry.NONE):
        raise ConfigurationError(f"The vendor name {name} is in use. Choose another.")
    return name


def _write(folder: Path, files: dict[str, str]) -> None:
    """Makes the folder with all its files, or leaves nothing behind."""
    try:
        folder.mkdir()
    except FileExistsError:
        raise ConfigurationError(f"{folder} exists already. Name a new folder with --folder.") from None
    except OSError as error:
        raise ConfigurationError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise ConfigurationError(f"Cannot write to {folder}: {error.strerror}.") from error
