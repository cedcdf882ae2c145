"""Words the failures that several kinds of patch have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dlpatch.errors import ConflictError, DlpatchError, PatchError, patch_error, suggestion
from dlpatch.packs.patch import Patch, Target

__all__ = ["conflict", "function_raised", "no_attribute"]


def conflict(patches: Sequence[Patch]) -> PatchError:
    """Returns the error for several replacements of one target."""
    return patch_error(
        [patch.id for patch in patches],
        patches[0].target,
        "They conflict, because a target can have only one replacement.",
        "Turn one into a wrapper, or give them ranges that do not overlap.",
        ConflictError,
    )


def function_raised(patch: Patch, function: str, error: Exception) -> PatchError:
    """Returns the error for a pack's own code that raised. `function` begins the sentence that says so."""
    text = str(error) if isinstance(error, DlpatchError) else repr(error)
    return patch_error(
        [patch.id], patch.target, f"{function} raised an error: {text.rstrip('.')}.", "Fix the cause."
    )


def no_attribute(patch_id: str, target: Target, owner: Any, name: str) -> PatchError:
    """Returns the error for a target that does not exist."""
    owner_name = getattr(owner, "__name__", type(owner).__name__)
    return patch_error(
        [patch_id],
        target,
        f"{owner_name} has no attribute {name}{suggestion(name, dir(owner))}.",
        "Correct the target, or give the patch a versions= range without this release.",
    )
