"""Checks that a patch can take the place of its target."""

from __future__ import annotations

import inspect
from typing import Any

from dlpatch.base.signatures import after_first, find_rejected_call, receiver_unnamed, without_annotations
from dlpatch.errors import patch_error
from dlpatch.packs.patch import Patch
from dlpatch.patching.closures import function_kind

__all__ = ["check_compatible"]


def check_compatible(patch: Patch, candidate: Any, original: Any, *, has_receiver: bool) -> None:
    """Raises `PatchError` unless `candidate` accepts every call that `original` accepts."""
    _check_kind(patch, candidate, original)
    offered = _signature(candidate)
    if offered is None:
        return
    taken = after_first(offered) if patch.kind == "wrap" else offered
    if taken is None:
        raise patch_error(
            [patch.id],
            patch.target,
            f"A wrapper must take `original` first, but this one has the signature {offered}.",
            "Add that parameter.",
        )
    wanted = _signature(original)
    if wanted is None:
        return
    unnamed = receiver_unnamed if has_receiver else lambda signature: signature
    call = find_rejected_call(unnamed(wanted), unnamed(taken))
    if call is not None:
        raise patch_error(
            [patch.id],
            patch.target,
            f"The target has the signature {wanted} and accepts the call {call}, "
            f"but the patch has the signature {offered} and does not.",
            "Make the patch accept every call of the original, or give it a versions= range.",
        )


def _check_kind(patch: Patch, candidate: Any, original: Any) -> None:
    # A plain decorator hides the kind of what it wraps, so either may be the true one.
    wanted = {function_kind(original), function_kind(_unwrapped(original))}
    offered = {function_kind(candidate), function_kind(_unwrapped(candidate))}
    outer = function_kind(original)
    if function_kind(candidate) == "plain":
        # It can pass on a coroutine or return an iterator, but has no coroutine to pass on as a replacement.
        fits = patch.kind == "wrap" or outer in ("plain", "generator") or outer in offered
    else:
        fits = function_kind(candidate) in wanted
    if not fits:
        raise patch_error(
            [patch.id],
            patch.target,
            f"The target is {_KIND_NAMES[outer]}, but the patch is {_KIND_NAMES[function_kind(candidate)]}.",
            "Define the patch as the same kind of function.",
        )


_KIND_NAMES = {
    "plain": "a plain function",
    "async": "an async function",
    "generator": "a generator function",
    "async generator": "an async generator function",
}


def _unwrapped(function: Any) -> Any:
    return function if isinstance(function, type) else inspect.unwrap(function)


def _signature(function: Any) -> inspect.Signature | None:
    """Returns the signature, or None for a builtin, whose stated signature is too often wrong."""
    inner = _unwrapped(function)
    if getattr(inner, "unchecked", None) is True or inspect.isbuiltin(inner):
        return None
    if type(inner).__module__ == "builtins" and inspect.ismethoddescriptor(inner):
        return None
    try:
        return without_annotations(inspect.signature(function))
    except (TypeError, ValueError):
        return None
