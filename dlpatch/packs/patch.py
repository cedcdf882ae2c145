"""The records that a pack's declarations are stored as."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dlpatch.errors import DeclarationError, DriftError

if TYPE_CHECKING:
    from packaging.version import Version

    from dlpatch.base.versions import VersionRange

__all__ = ["Condition", "Feature", "Kind", "ModelRegistry", "Patch", "Site", "Target", "Undo", "Watch"]

Kind = Literal["wrap", "replace", "build", "add", "setup", "model"]
Undo = Callable[[], object]


class Site(NamedTuple):
    """A site is a line in the code of a pack or a plugin."""

    file: str = ""
    line: int = 1


@dataclass(frozen=True)
class Target:
    """A target names what is patched, as `module:attribute.path`. A setup or a model has no path."""

    module: str
    path: str = ""

    @classmethod
    def parse(cls, text: object) -> Target:
        module, _, path = text.partition(":") if isinstance(text, str) else ("", "", "")
        names = [*module.split("."), *path.split(".")]
        if not all(name.isidentifier() for name in names):
            raise DeclarationError(f"{text!r} is not a target. Write it as 'module:attribute.path'.")
        return cls(module, path)

    def __str__(self) -> str:
        return f"{self.module}:{self.path}" if self.path else self.module


@dataclass(frozen=True)
class Condition:
    """A condition limits a declaration to some releases, vendors and versions of other packages."""

    versions: VersionRange | None = None
    vendors: tuple[str, ...] | None = None
    requires: Mapping[str, str] = field(default_factory=dict)

    def admits(self, version: str | Version) -> bool:
        """Tells whether this release of the engine is in range, whatever the vendor."""
        return self.versions is None or version in self.versions


@dataclass(eq=False)
class Feature:
    """A feature is a part of a pack that the engine can run without. `Pack.feature` makes one."""

    name: str
    #: What is called to use the feature.
    entries: tuple[Target, ...] = ()
    #: The modules, and the top-level names, of the pack that only this feature needs.
    code: tuple[Target, ...] = ()
    #: Why the installed engine cannot have the feature, or None if it can.
    refusal: str | None = None

    def require(self) -> None:
        """Raises `DriftError` if a seam that the feature needs has drifted in the installed engine."""
        if self.refusal:
            raise DriftError(self.refusal)


@dataclass(frozen=True, eq=False)
class Patch:
    """A patch is one declared change to one target."""

    id: str
    kind: Kind
    target: Target
    #: What was decorated; for a model, its `module:Class`.
    function: Any
    engine: str
    #: The module that holds the declaration.
    module: str
    reason: str
    condition: Condition = field(default_factory=Condition)
    remove_when: str | None = None
    order: int = 0
    enabled: bool | Callable[[], bool] = True
    independent: str | None = None
    compare: Callable[[Any, Any], object] | None = None
    feature: Feature | None = None
    site: Site = Site()  # noqa: RUF009

    @property
    def is_action(self) -> bool:
        """Tells whether it does something that is undone later, rather than setting an attribute."""
        return self.kind in ("setup", "model")


@dataclass(frozen=True)
class Watch:
    """A watch puts a name into the lock without patching it. Its code counts, unless it is only `used`."""

    role: Literal["watched", "used"]
    target: Target
    condition: Condition
    reason: str
    feature: Feature | None
    site: Site


@dataclass(frozen=True, eq=False)
class ModelRegistry:
    """A model registry says where an engine keeps its model classes, and how to add one."""

    target: Target
    register: Callable[[Any, str, str], Undo]
    condition: Condition
    site: Site
