"""Decides what `dlpatch install` installs."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dlpatch.env import logger
from dlpatch.errors import InstallError, NetworkError
from dlpatch.index.client import Index, Link, admits_this_python
from dlpatch.index.download import fetch_sources
from dlpatch.install.torch_builds import choose_torch, is_cpu_build, is_cuda_torchvision, pin_torch
from dlpatch.releases.catalogue import Engine, Needs, load_matrix, torch_warning

if TYPE_CHECKING:
    from dlpatch.vendors.interface import Vendor

__all__ = ["Plan", "choose_release", "make_plan", "misfits"]

# Any other label marks a maker's own build, whose number says nothing about the torch that it fits.
_USUAL_LABEL = re.compile(r"|cpu|cu\d+|portable")


@dataclass(frozen=True)
class Plan:
    """A plan lists the requirements that install one release of an engine for one vendor."""

    engine: str
    version: str
    vendor: str
    packages: list[str]  # with their dependencies; torch comes first
    without_dependencies: list[str]  # these would replace torch or bring CUDA libraries
    kept: list[str]
    foreign_wheel: Link | None  # where no wheel fits this host: the one whose Python files are taken
    cuda_torchvision: Link | None  # the same, where the index has no torchvision for a CPU torch
    beside_torch: list[Requirement]  # these must fit the torch in the end

    def text(self) -> str:
        lines = [
            f"# {self.engine} {self.version} for {self.vendor}",
            *(f"# keeps {kept}" for kept in self.kept),
        ]
        lines += [*self.packages, "# without their dependencies:", *self.without_dependencies]
        if self.cuda_torchvision:
            lines.append(f"# and only the Python files of {self.cuda_torchvision.filename}")
        if self.foreign_wheel:
            lines.append(
                f"# no wheel fits this host, so only the Python files of {self.foreign_wheel.filename}:"
            )
        return "\n".join([*lines, f"{self.engine}=={self.version}"])


def choose_release(request: str, force: bool) -> tuple[Engine, str]:
    """Returns the release that ENGINE[==VERSION] asks for. Raises InstallError with the valid choices."""
    engines = load_matrix().engines
    name, equals, wanted = (part.strip() for part in request.lower().partition("=="))
    if name not in engines:
        raise InstallError(
            f"The engine {request!r} is unknown. Give ENGINE[==VERSION] with one of: {', '.join(engines)}."
        )
    engine = engines[name]
    if not equals:
        return engine, engine.newest
    choices = f"Choose from: {', '.join(engine.releases)}."
    try:
        version = Version(wanted)
    except InvalidVersion:
        raise InstallError(f"{wanted!r} is not a version of {name}. {choices}") from None
    for release in engine.releases:
        if Version(release) == version:
            return engine, release
    seams = [
        seam for release, found in engine.kept_out.items() if Version(release) == version for seam in found
    ]
    if seams or version < Version(engine.newest):
        problem = f"{name} {version} is not supported."
        if seams:
            problem += f" These seams keep it out: {', '.join(seams)}."
        if not force:
            raise InstallError(f"{problem} {choices}")
        logger.warning("%s It is installed anyway, because DLPATCH_FORCE is set.", problem)
    return engine, str(version)


def make_plan(
    engine: Engine,
    version: str,
    vendor: Vendor,
    torch: str | None,
    index: Index,
    installed: Mapping[str, str],
) -> Plan:
    """Plans an install beside `installed`, which maps canonical names to versions. Raises InstallError."""
    if torch and not re.fullmatch(
        r"\d+\.\d+\.\d+(\.post\d+)?(\+[a-z0-9]+([._-][a-z0-9]+)*)?", torch := torch.strip().lower()
    ):
        raise InstallError(
            f"--torch {torch!r} is not a version. Give one such as {load_matrix().default_torch}."
        )
    declared: dict[str, SpecifierSet] = {}
    foreign_wheel, is_reachable = None, True
    try:
        foreign_wheel = _foreign_wheel(engine, version, index)
        declared = _declared_bounds(engine.name, version, index)
        torch = choose_torch(engine.name, version, vendor, torch, installed, index)
    except NetworkError as error:  # pip may know more ways to log in
        logger.warning(
            "%s The install continues without the release's own bounds on its requirements.", error
        )
        torch, is_reachable = choose_torch(engine.name, version, vendor, torch, installed, None), False
    if Version(version) > Version(engine.newest):
        logger.warning(
            f"{engine.name} {version} is newer than the newest supported release, so it gets the "
            f"requirements of {engine.newest}. `dlpatch check {engine.name}=={version}` tells if it can run."
        )
    elif warning := torch_warning(engine.name, version, vendor.name, torch):
        logger.warning(warning)

    own = vendor.requirements
    if own.from_its_maker:
        logger.info(
            f"dlpatch does not install {own.from_its_maker} for {vendor.name}. Get them from its maker."
        )

    release = Version(torch)
    numbers = {"torch": release.base_version, "torchvision": f"0.{release.minor + 15}"}
    selector = min(version, engine.newest, key=Version)
    needs = [n for n in load_matrix().needs if n.applies(engine.name, selector, release.base_version)]
    needs.append(Needs(packages=own.packages, beside_torch=own.beside_torch))

    def bounded(groups: Iterable[Iterable[str]]) -> list[Requirement]:
        chosen = {}
        for requirement in (Requirement(text.format(**numbers)) for group in groups for text in group):
            name = canonicalize_name(requirement.name)
            requirement.specifier = requirement.specifier or declared.get(name, SpecifierSet())
            chosen[name] = requirement
        return [chosen[name] for name in sorted(chosen)]

    if installed.get("torch", torch) != torch:  # Packages that were built for the old torch are replaced too.
        installed = {}
    beside_torch = bounded(n.beside_torch for n in needs)
    # An install that failed halfway may have left the new torch beside what was built for the old one.
    unfit = misfits(beside_torch, {**installed, "torch": torch})
    wanted: dict[str, Requirement] = {canonicalize_name(r.name): r for r in unfit}
    cuda_torchvision = None
    if "torchvision" in wanted and is_cpu_build(torch) and is_reachable:
        links = [
            k
            for k in index.wheels("torchvision")
            if k.installs_here and k.version in wanted["torchvision"].specifier
        ]
        if best := max(
            links, key=lambda k: (k.version.local == "cpu", not k.yanked, k.version), default=None
        ):
            wanted["torchvision"] = Requirement(f"torchvision=={best.version}")
            if is_cuda_torchvision(best.version):
                cuda_torchvision = best
                del wanted["torchvision"]
    kept = [
        name for r in beside_torch if (name := canonicalize_name(r.name)) not in wanted and name in installed
    ]
    return Plan(
        engine=engine.name,
        version=version,
        vendor=vendor.name,
        packages=[pin_torch(torch, vendor), *map(str, bounded(n.packages for n in needs))],
        without_dependencies=[
            *map(str, bounded(n.without_dependencies for n in needs)),
            *map(str, wanted.values()),
        ],
        kept=[
            f"{name} {installed[name]}"
            for name in ("torch", *kept)
            if name in installed and not (name == "torchvision" and cuda_torchvision)
        ],
        foreign_wheel=foreign_wheel,
        cuda_torchvision=cuda_torchvision,
        beside_torch=beside_torch,
    )


def misfits(beside_torch: Iterable[Requirement], installed: Mapping[str, str]) -> list[Requirement]:
    """Returns the requirements that are not installed, or whose installed build is for another torch."""

    def fits(requirement: Requirement) -> bool:
        if not (version := installed.get(name := canonicalize_name(requirement.name))):
            return False
        label = version.partition("+")[2]
        if name == "triton" or not _USUAL_LABEL.fullmatch(label):
            return True
        is_for_cuda = name == "torchvision" and is_cuda_torchvision(Version(version))
        is_in_range = requirement.specifier.contains(version, prereleases=True)
        return is_in_range and not (is_for_cuda and is_cpu_build(installed.get("torch", "")))

    return [requirement for requirement in beside_torch if not fits(requirement)]


def _foreign_wheel(engine: Engine, version: str, index: Index) -> Link | None:
    """Returns another platform's wheel to take the Python files from, or None if one fits this host."""
    everything = index.wheels(engine.name)
    links = [link for link in everything if Version(version) in (link.version, Version(link.version.public))]
    if everything and not links:
        choices = ", ".join(engine.releases)
        raise InstallError(f"{engine.name} has no release {version} on {index}. Choose from: {choices}.")
    if any(link.installs_here for link in links):
        return None
    link = index.wheel(engine.name, Version(version))
    _check_python(engine.name, version, link.requires_python)
    if engine.runs_without_compiled_files:
        return link
    host = " ".join([f"Python {platform.python_version()} on {platform.machine()}", *platform.libc_ver()])
    tags = ", ".join(sorted({f"{tag.interpreter}-{tag.platform}" for link in links for tag in link.tags}))
    raise InstallError(
        f"{engine.name} {version} has no wheel for {host.strip()}. Its wheels are for: {tags}."
    )


def _check_python(engine: str, version: str, requires_python: str | None) -> None:
    if not admits_this_python(requires_python):
        raise InstallError(
            f"{engine} {version} needs Python {requires_python}, and this is {platform.python_version()}. "
            "Use another Python, or another release."
        )


def _declared_bounds(engine: str, version: str, index: Index) -> dict[str, SpecifierSet]:
    bounds: dict[str, SpecifierSet] = {}
    metadata = fetch_sources(index, engine, Version(version)).metadata()
    _check_python(engine, version, metadata["Requires-Python"])
    for line in metadata.get_all("Requires-Dist", []):
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            bounds[canonicalize_name(requirement.name)] = requirement.specifier
    return bounds
