"""Compares versions by their release numbers, and finds the version of an installed package."""

from __future__ import annotations

import importlib.metadata

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from dlpatch import env
from dlpatch.base.modules import locate
from dlpatch.errors import DeclarationError, VersionError

__all__ = ["VersionRange", "installed_version", "release"]


def release(version: str | Version) -> Version:
    """Returns the release that a build counts as: its numbers and any `.postN`. Raises `VersionError`."""
    try:
        parsed = Version(str(version))
    except InvalidVersion:
        raise VersionError(f"{version!r} is not a version.") from None
    post = "" if parsed.post is None else f".post{parsed.post}"
    return Version(parsed.base_version + post)


class VersionRange:
    """A range of releases, such as `>=0.27,<0.35`. Every build is in either `<X` or `>=X`."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        try:
            specifiers = SpecifierSet(text)
        except InvalidSpecifier:
            raise DeclarationError(f"{text!r} is not a version range such as '>=0.27,<0.35'.") from None
        clauses = []
        for specifier in specifiers:
            operator, bound = specifier.operator, specifier.version
            if operator in ("<=", ">", "==="):
                raise DeclarationError(
                    f"The range {text!r} uses {operator!r}, which leaves .postN releases in a gap. "
                    "Use '<' or '>=' with the first release that differs."
                )
            clauses.append(operator + (bound if bound.endswith("*") else str(release(bound))))
        self._specifiers = SpecifierSet(",".join(clauses))

    def __contains__(self, version: str | Version) -> bool:
        return release(version) in self._specifiers

    def __str__(self) -> str:
        return self.text


def installed_version(name: str) -> str | None:
    """Returns the version of a distribution or import name, or None. DLPATCH_VERSIONS overrides it."""
    declared = env.declared_version(name)
    if declared is not None:
        return declared
    found = _distribution_version(name)
    if found is not None or locate(name) is None:
        return found
    # In forks and `-cpu` builds the distribution has another name than the package. This search is slow.
    providers = importlib.metadata.packages_distributions().get(name.partition(".")[0], [])
    versions = {_distribution_version(provider) for provider in providers if provider}
    return versions.pop() if len(versions) == 1 else None


def _distribution_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
