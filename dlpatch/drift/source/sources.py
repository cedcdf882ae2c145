"""Opens a SOURCE of the command line: `name==version`, `name`, a wheel file or a source folder."""

import contextlib
import email.parser
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dlpatch import env
from dlpatch.base.toml import read_toml
from dlpatch.base.versions import release
from dlpatch.drift.source.files import Files, FolderFiles, WheelFiles, has_package
from dlpatch.errors import SourceError
from dlpatch.index.wheels import Wheel
from dlpatch.releases.catalogue import load_matrix

__all__ = ["Source", "open_pair", "open_source", "supported_releases"]

_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:==\s*(\S+))?")
_VERSION_LINE = re.compile(rb"""(?m)^__version__\b[^'"\n]*['"]([^'"\n]+)['"]""")
_IMPORT_ROOTS = (".", "src", "python")
_NOT_ENGINES = {"benchmarks", "docs", "examples", "scripts", "test", "tests", "tools"}


@dataclass(frozen=True)
class Source:
    """A source is one release of an engine, opened for reading."""

    label: str
    engine: str
    version: Version
    files: Files
    project: str | None = None  # its name on the index, if it came from there
    fetched: Path | None = None  # the file that it was fetched into


def open_pair(old: str, new: str) -> tuple[Source, Source]:
    """Opens two releases of any one engine. Raises SourceError."""
    first = open_source(old, None)
    return first, open_source(
        f"{first.project}=={new}" if first.project and _is_bare_version(new) else new,
        [first.engine],
        needs_version=False,
    )


def _is_bare_version(text: str) -> bool:
    return bool(re.fullmatch(r"\d+(\.\w+)+", text.strip())) and not os.path.exists(text)


def open_source(text: str, engines: list[str] | None, needs_version: bool = True) -> Source:
    """Opens a release of one of these engines, which are given by import name. Raises SourceError.

    Without a list, the engine is the package that the release is named for, and it needs no version.
    """
    needs_version &= engines is not None
    text = text.strip()
    path = Path(os.path.expanduser(text))
    requirement = _REQUIREMENT.fullmatch(text)
    is_path = os.sep in text or text.endswith(".whl") or not requirement
    # A bare engine name means its newest release, even beside a checkout of the same name.
    if text and os.path.exists(path) and (is_path or text.lower() not in (engines or load_matrix().engines)):
        if path.is_dir():
            return _from_folder(path, engines or _packages_in(path), needs_version)
        if path.suffix.lower() != ".whl":
            raise SourceError(
                f"{path} is not a wheel file. If it holds source code, unpack it and give the folder."
            )
        return _from_wheel(Wheel(path), engines)
    if is_path or not requirement:
        raise SourceError(
            f"{text!r} is not name==version, a name, or a wheel file or source folder that exists."
        )
    project, wanted = requirement.groups()
    try:
        version = Version(wanted) if wanted else None
    except InvalidVersion:
        raise SourceError(f"{wanted!r} in {text!r} is not a version. Write it as in vllm==0.35.0.") from None
    return _from_wheel(_fetch(project, version), engines, project)


def supported_releases(names: list[str]) -> list[str]:
    """Returns `name==version` for every supported release of these engines. Raises SourceError."""
    engines = load_matrix().engines
    names = [name.strip().lower() for name in names]
    if unknown := [name for name in names if name not in engines]:
        raise SourceError(
            f"{unknown[0]!r} is not the name of an engine. With --supported, give: {', '.join(engines)}."
        )
    return [f"{name}=={version}" for name in names for version in engines[name].releases]


def _fetch(project: str, version: Version | None) -> Wheel:
    # These are imported only now, because a local source needs no index.
    from dlpatch.index.client import Index
    from dlpatch.index.download import fetch_sources
    from dlpatch.index.settings import read_settings

    return fetch_sources(Index(read_settings()), project, version)


def _packages_in(folder: Path) -> list[str]:
    """Returns the packages that a folder may be a release of. A known engine hides its tests and tools."""
    folder = folder.resolve()
    if (folder / "__init__.py").exists():
        return [folder.name]
    places = (place for root in _IMPORT_ROOTS for place in (folder / root).glob("*/__init__.py"))
    names = sorted({place.parent.name for place in places} - _NOT_ENGINES)
    return [name for name in names if name in load_matrix().engines or name == folder.name] or names


def _from_wheel(wheel: Wheel, engines: list[str] | None, project: str | None = None) -> Source:
    files, metadata = WheelFiles(wheel), wheel.metadata()
    engines = engines or sorted(
        {path.partition("/")[0].removesuffix(".py") for path in wheel.members if path.endswith(".py")}
        - _NOT_ENGINES
    )
    name = canonicalize_name(metadata["Name"])
    found = [engine for engine in engines if has_package(files, engine)]
    engine = _only([e for e in found if canonicalize_name(e) == name] or found, wheel.label, engines)
    # DLPATCH_VERSIONS applies to local builds, not to the releases on an index.
    declared = None if project else env.declared_version(engine)
    version = _version(declared or metadata["Version"], wheel.label, engine)
    return Source(f"{name} {version}", engine, version, files, project, wheel.path if project else None)


def _from_folder(folder: Path, engines: list[str], needs_version: bool) -> Source:
    folder = folder.resolve()
    places = [(folder / root, engine) for root in _IMPORT_ROOTS for engine in engines]
    places += [(folder.parent, engine) for engine in engines if engine == folder.name]
    roots = {engine: root for root, engine in reversed(places) if has_package(FolderFiles([root]), engine)}
    engine = _only(list(roots), str(folder), engines)
    stated = env.declared_version(engine) or next(_stated_versions(folder, roots[engine], engine), "")
    if not needs_version:
        return Source(
            f"{engine} {stated} ({folder})".replace("  ", " "),
            engine,
            Version("0"),
            FolderFiles([roots[engine]]),
        )
    version = _version(stated, str(folder), engine)
    return Source(f"{engine} {version} ({folder})", engine, version, FolderFiles([roots[engine]]))


def _stated_versions(folder: Path, root: Path, engine: str) -> Iterator[str]:
    for metadata in (*root.glob(f"{engine}-*.dist-info/METADATA"), *folder.glob("PKG-INFO")):
        yield email.parser.BytesHeaderParser().parsebytes(metadata.read_bytes()).get("Version", "")
    for project in (root, folder):
        with contextlib.suppress(OSError, ValueError, KeyError):
            yield str(read_toml(project / "pyproject.toml")["project"]["version"])
    for suffix in ("/_version.py", "/version.py", "/__init__.py", ".py"):
        if line := _VERSION_LINE.search(FolderFiles([root]).read(engine.replace(".", "/") + suffix) or b""):
            yield line[1].decode(errors="replace")


def _only(found: list[str], label: str, engines: list[str]) -> str:
    if not found:
        wanted = f"none of the engines that are asked for ({', '.join(engines)})" if engines else "no package"
        raise SourceError(f"{label} holds {wanted}. For `lock` and `check`, name your pack with --pack.")
    if len(found) > 1:
        raise SourceError(f"{label} holds {' and '.join(sorted(found))}. Give the folder of one of them.")
    return found[0]


def _version(text: str, label: str, engine: str) -> Version:
    with contextlib.suppress(InvalidVersion):
        if any(Version(text).release):
            return release(text)
    problem = f"has the version {text!r}, which is not a release number" if text else "states no version"
    raise SourceError(f"{label} {problem}. Say which release it is with DLPATCH_VERSIONS={engine}=VERSION.")
