"""DLPATCH_ENABLE and DLPATCH_DISABLE."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from dlpatch import env
from dlpatch.errors import ConfigurationError, suggestion
from dlpatch.packs import registry

__all__ = ["check_patterns", "names"]


def names(variable: env.Variable, patch_id: str) -> bool:
    """Whether the variable names the patch, by its id, its pack or a glob."""
    return any(_matches(pattern, patch_id) for pattern in variable.items())


def check_patterns(trusted: Collection[str]) -> list[str]:
    """Returns every pattern. Raises `ConfigurationError` for one that matches no known pack or patch."""
    patterns = [(variable, item) for variable in (env.ENABLE, env.DISABLE) for item in variable.items()]
    for variable, pattern in patterns:
        if pattern in trusted or _is_known(pattern):
            continue
        # It may be meant for another engine or vendor.
        registry.load_all()
        if not _is_known(pattern):
            raise ConfigurationError(
                f"{variable.name} names {pattern!r}, which matches no known pack or patch{_hint(pattern)}. "
                "`dlpatch status` lists the ids."
            )
    return [pattern for _, pattern in patterns]


def _matches(pattern: str, patch_id: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in (patch_id, patch_id.partition(".")[0]))


def _known() -> list[str]:
    return [name for pack in registry.packs() for name in (pack.name, *(patch.id for patch in pack.patches))]


def _is_known(pattern: str) -> bool:
    return any(_matches(pattern, name) for name in [*_known(), *(f"{p.name}." for p in registry.packs())])


def _hint(pattern: str) -> str:
    without_pack = [name for name in _known() if name.lower().endswith("." + pattern.lower())]
    if without_pack:
        return f" (did you mean {without_pack[0]}?)"
    packs = ", ".join(pack.name for pack in registry.packs())
    return suggestion(pattern, _known()) or f" (the packs are {packs})"
