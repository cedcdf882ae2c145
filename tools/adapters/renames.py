"""Measures how many renames of an engine's members `dlpatch check` notices.

It takes each name that an adapter uses as an attribute and that a class of the engine defines. It renames one
at a time throughout the newest supported release, and compares the result with the lock. The names are found
from the text alone, so that the resolver does not choose its own test.
"""

import argparse
import ast
import builtins
import collections
import dataclasses
import random
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlpatch.drift.compare import compare
from dlpatch.drift.dependencies import PackDependencies
from dlpatch.drift.lockfile import read_lock
from dlpatch.drift.source.files import Files
from dlpatch.drift.source.reader import Reader
from dlpatch.drift.source.sources import Source
from dlpatch.drift.source.syntax import reading_trees
from dlpatch.runtime.loading import load_all
from tools.adapters.releases import add_engines_argument, newest_sources

__all__ = ["Renamed", "is_noticed", "touched_members"]

_PACKAGE = Path(__file__).parents[2] / "dlpatch"
_GOAL = 0.9
_MEMBER = re.compile(rb"self\.(\w+)(?:: [^=\n]+)? = |\n    (?:async )?def (\w+)|\n    (\w+)(?:: | = )")
# Adapters call objects of these too, and the text does not tell whose member a name is.
_OTHER_OWNERS = (
    *(value for value in vars(builtins).values() if isinstance(value, type)),
    *(
        collections.deque,
        ContextVar,
        dataclasses.Field,
        np.ndarray,
        Path,
        re.Pattern,
        re.Match,
        ThreadPoolExecutor,
        torch.Tensor,
        torch.device,
    ),
)
# The fields of a checkpoint's config belong to transformers, whatever the engine calls its own.
_CHECKPOINT_CONFIG = re.compile(r"(hf_config|text_config(\(\))?|(self|module)\.config)$")
_MODEL_CODE = ("models.py", "configs.py", "llama4.py", "pangu.py")


class Renamed:
    """The files of a release in which one name is changed wherever it stands."""

    def __init__(self, files: Files, name: str) -> None:
        self._files, self._name = files, name.encode()
        self.has_folder, self.has_compiled = files.has_folder, files.has_compiled
        self.python_files = files.python_files

    def read(self, path: str) -> bytes | None:
        source = self._files.read(path)
        if source is None or self._name not in source:
            return source
        # A module of the same name keeps its own.
        imports = rb"(?m)^[ \t]*(?:from [\w.]+ import|import .*)"
        return re.sub(
            rb"%s|\b(%s)\b" % (imports, self._name), lambda m: m[0] + b"_renamed" * bool(m[1]), source
        )


def touched_members(source: Source) -> list[str]:
    """Returns the names of the engine's members that its adapter reads, sets or calls."""
    texts = (source.files.read(path) or b"" for path in source.files.python_files(source.engine))
    members = {b"".join(found).decode() for text in texts for found in _MEMBER.findall(text)}
    others = {*dir(torch.nn.Module()), *(name for owner in _OTHER_OWNERS for name in dir(owner))}
    for path in _PACKAGE.rglob("*.py"):
        if "engines" not in path.parts or {"shared", source.engine} & set(path.parts):
            others.update(_own_members(ast.parse(path.read_bytes())))
    paths = (_PACKAGE / "engines" / source.engine).rglob("*.py")
    return sorted({name for path in paths for name in _attributes(path, source.version)} & members - others)


def _own_members(tree: ast.AST) -> Iterator[str]:
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in cls.body:
            yield getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "")
        for part in ast.walk(cls):
            if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                yield part.attr if ast.unparse(part.value) == "self" else ""


def _is_for_other_releases(statement: ast.stmt, version: Version) -> bool:
    calls = [each for each in getattr(statement, "decorator_list", ()) if isinstance(each, ast.Call)]
    ranges = [{each.arg: each.value for each in call.keywords}.get("versions") for call in calls]
    return bool(ranges) and all(
        isinstance(each, ast.Constant) and version not in SpecifierSet(str(each.value)) for each in ranges
    )


def _attributes(path: Path, version: Version) -> Iterator[str]:
    body = (each for each in ast.parse(path.read_bytes()).body if not _is_for_other_releases(each, version))
    nodes = [node for statement in body for node in ast.walk(statement)]
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        owner = ast.unparse(node.value)
        is_config = _CHECKPOINT_CONFIG.search(owner) or (owner == "config" and path.name in _MODEL_CODE)
        if not is_config and not (owner.islower() and owner.partition(".")[0] in imported):
            yield node.attr


def is_noticed(source: Source, dependencies: PackDependencies, name: str) -> bool:
    reader = Reader(Renamed(source.files, name), source.engine)
    with reading_trees():
        return compare(dependencies, read_lock(dependencies.pack), reader, source.version).exit_code != 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.adapters.renames", description=__doc__)
    add_engines_argument(parser)
    parser.add_argument("--sample", type=int, help="rename only this many members of each engine")
    options = parser.parse_args()
    packs, shares = {pack.name: pack for pack in load_all()}, []
    for source in newest_sources(options.engines):
        dependencies, names = PackDependencies(packs[source.engine]), touched_members(source)
        if is_noticed(source, dependencies, "no_such_member"):
            raise SystemExit(f"{source.label} does not agree with its lock, even without a rename.")
        names = random.Random(0).sample(names, min(options.sample or len(names), len(names)))
        missed = sorted(name for name in names if not is_noticed(source, dependencies, name))
        shares.append(1 - len(missed) / len(names))
        print(f"{source.label}: {len(names) - len(missed)} of {len(names)} renames noticed.")
        print("  Missed:", ", ".join(missed) or "none", flush=True)
    return int(min(shares) < _GOAL)


if __name__ == "__main__":
    sys.exit(main())
