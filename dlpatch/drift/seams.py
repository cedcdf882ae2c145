"""Defines seams, and the ways in which code depends on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from dlpatch.drift.usage.records import Usage
from dlpatch.packs.patch import Feature, Patch, Site

__all__ = ["ROLES_OF_PATCHES", "ROLES_OF_USAGES", "Dependency", "Role", "Seam"]

Role = Literal["wrapped", "replaced", "built", "added", "watched", "used", "imported", "overridden"]

ROLES_OF_PATCHES: dict[str, Role] = {
    "wrap": "wrapped",
    "replace": "replaced",
    "build": "built",
    "add": "added",
}
#: The other kinds of usage only say more about a seam that has a role already.
ROLES_OF_USAGES: dict[str, Role] = {"imported": "imported", "member": "used", "overridden": "overridden"}


@dataclass(frozen=True, eq=False)
class Dependency:
    """A dependency is one declaration or one usage of an engine's name."""

    role: Role | None
    site: Site
    #: The features that need it. None stands for the engine itself.
    features: tuple[Feature | None, ...] = (None,)
    patch: Patch | None = None
    usage: Usage | None = None
    #: It takes the place of the original's code, so a change in that code is lost.
    replaces: bool = False
    #: The name must exist, or else the release cannot be locked.
    is_required: bool = False

    @property
    def has_fallback(self) -> bool:
        return bool(self.usage and self.usage.guard == "fallback")


@dataclass
class Seam:
    """A seam is one name in the engine, with all the dependencies on it."""

    name: str
    dependencies: list[Dependency]

    @cached_property
    def roles(self) -> set[Role]:
        return {dependency.role for dependency in self.dependencies if dependency.role} or {"used"}

    @property
    def is_member(self) -> bool:
        """Tells whether only the seam's existence and signature count."""
        return self.roles == {"used"}

    @property
    def is_declared(self) -> bool:
        return any(dependency.usage is None for dependency in self.dependencies)

    @property
    def last_name(self) -> str:
        return self.name.replace(":", ".").rpartition(".")[2]
