"""Declares what only some releases of an engine have, so that adapters never probe for it.

A probe such as `hasattr` takes a renamed member for an older release, and silently drops its feature.
"""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any

from dlpatch.base.versions import VersionRange, installed_version
from dlpatch.packs.patch import Watch

__all__ = ["Member", "is_installed"]

# Where the engine is absent, as in a build of the docs, the newest release counts.
_NEWEST = "9999"


@cache
def _version(engine: str) -> str:
    return installed_version(engine) or _NEWEST


def is_installed(engine: str, versions: str) -> bool:
    """Tells whether the installed release of the engine is in the range."""
    return _version(engine) in VersionRange(versions)


class Member:
    """A member of an engine's class, made from what `pack.uses` returns. The lock checks its range."""

    def __init__(self, declaration: Watch) -> None:
        self.declaration = declaration
        self.name = declaration.target.path.rpartition(".")[2]

    @cached_property
    def exists(self) -> bool:
        return self.declaration.condition.admits(_version(self.declaration.target.module.partition(".")[0]))

    def read(self, holder: object, default: Any = None) -> Any:
        """Returns the member of `holder`, or `default` in a release that lacks it."""
        return getattr(holder, self.name) if self.exists else default
