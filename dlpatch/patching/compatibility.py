"""Whether a patch can stand in for its target."""

from __future__ import annotations

import inspect
from typing import Any

from dlpatch.base.signatures import after_first, find_rejected_call, without_annotations
from dlpatch.errors import patch_error
from dlpatch.packs.patch import Patch
from dlpatch.patching.closures import nature

__all__ = ["check_fit"]


def check_fit(patch: Patch, candidate: Any, original: Any, *, has_receiver: bool) -> None:
    """Raises `PatchError` unless `candidate` accepts every call that `original` accepts."""
    _check_nature(patch, candidate, original)
    offered = _signature(candidate)
    if offered is None:
        return
    taken = after_first(offered) if patch.kind == "wrap" else offered
    if taken is None:
        raise patch_error(
            [patch.id],
            patch.target,
            found=f"a wrapper with the signature {offered}",
            expected="one that takes `original` first",
            remedy="Add that parameter",
        )
    wanted = _signature(original)
    if wanted is None:
        return
    unnamed = _receiver_unnamed if has_receiver else lambda signature: signature
    call = find_rejected_call(unnamed(wanted), unnamed(taken))
    if call is not None:
        raise patch_error(
            [patch.id],
            patch.target,
            found=f"the signature {wanted}, which accepts the call {call}",
            expected=f"one that fits the patch's {offered}",
            remedy="Make the patch accept every call of the original, give it a versions= range",
        )


def _check_nature(patch: Patch, candidate: Any, original: Any) -> None:
    # A plain decorator hides the nature of what it wraps, so either may be the true one.
    wanted = {nature(original), nature(_unwrapped(original))}
    offered = {nature(candidate), nature(_unwrapped(candidate))}
    outer = nature(original)
    if nature(candidate) == "plain":
        # It can pass on a coroutine or return an iterator, but has no coroutine to pass on as a replacement.
        fits = patch.kind == "wrap" or outer in ("plain", "generator") or outer in offered
    else:
        fits = nature(candidate) in wanted
    if not fits:
        raise patch_error(
            [patch.id],
            patch.target,
            found=f"a target that is {_NATURES[outer]}",
            expected=f"{_NATURES[nature(candidate)]}, as the patch is",
            remedy="Define the patch as the target is defined",
        )


_NATURES = {
    "plain": "a plain function",
    "async": "an async function",
    "generator": "a generator function",
    "async generator": "an async generator function",
}


def _unwrapped(function: Any) -> Any:
    return function if isinstance(function, type) else inspect.unwrap(function)


def _signature(function: Any) -> inspect.Signature | None:
    """None for builtins, whose stated signatures are too often wrong to hold a patch to."""
    inner = _unwrapped(function)
    if getattr(inner, "unchecked", None) is True or inspect.isbuiltin(inner):
        return None
    if type(inner).__module__ == "builtins" and inspect.ismethoddescriptor(inner):
        return None
    try:
        return without_annotations(inspect.signature(function))
    except (TypeError, ValueError):
        return None


def _receiver_unnamed(signature: inspect.Signature) -> inspect.Signature:
    """Nobody passes `self` by keyword, so a patch may call it what it likes."""
    parameters = list(signature.parameters.values())
    if parameters and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        parameters[0] = parameters[0].replace(kind=inspect.Parameter.POSITIONAL_ONLY)
    elif parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        # A decorator's (*args, **kwargs) is still always given one.
        parameters.insert(0, inspect.Parameter("_receiver", inspect.Parameter.POSITIONAL_ONLY))
    return signature.replace(parameters=parameters)
