"""Shares compiled modules between environments. Compiling what one engine imports takes half a minute."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

__all__ = ["borrow_bytecode"]


def borrow_bytecode(environment: Path, others: Iterable[Path]) -> None:
    """Links into the environment the bytecode that other environments have for the very same source files.

    uv installs a file as a hard link into its cache, so equal packages have the same files.
    """
    for other in others:
        for compiled in other.glob("lib/python*/site-packages/**/__pycache__/*.pyc"):
            link = environment / compiled.relative_to(other)
            source = compiled.name.partition(".")[0] + ".py"
            # pytest's rewritten modules hold their own path.
            if "pytest" in compiled.name or link.exists():
                continue
            with contextlib.suppress(OSError):
                if os.path.samefile(compiled.parents[1] / source, link.parents[1] / source):
                    link.parent.mkdir(exist_ok=True)
                    os.link(compiled, link)
