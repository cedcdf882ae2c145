"""Matches the patterns of DLPATCH_ENABLE and DLPATCH_DISABLE against packs and patches."""

from __future__ import annotations

from fnmatch import fnmatchcase

from dlpatch import env
from dlpatch.errors import suggestion
from dlpatch.packs import registry

__all__ = ["hint", "is_named_in", "matches_anything"]


def is_named_in(variable: env.Variable, patch_id: str) -> bool:
    """Tells whether the variable names the patch, by its id, by its pack or with a glob."""
    return any(_matches(pattern, patch_id) for pattern in variable.items())


def matches_anything(pattern: str) -> bool:
    """Tells whether the pattern matches a pack or a patch that has been declared."""
    # `acme.*` is no typo even if the pack acme has no patch.
    prefixes = [f"{pack.name}." for pack in registry.packs()]
    return any(_matches(pattern, name) for name in [*_known_names(), *prefixes])


def hint(pattern: str) -> str:
    """Returns a remark in parentheses on what a pattern that matches nothing may have meant."""
    without_pack = [name for name in _known_names() if name.lower().endswith("." + pattern.lower())]
    if without_pack:
        return f" (did you mean {without_pack[0]}?)"
    packs = ", ".join(pack.name for pack in registry.packs())
    return suggestion(pattern, _known_names()) or f" (the packs are {packs})"


def _matches(pattern: str, patch_id: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in (patch_id, patch_id.partition(".")[0]))


def _known_names() -> list[str]:
    return [name for pack in registry.packs() for name in (pack.name, *(patch.id for patch in pack.patches))]
