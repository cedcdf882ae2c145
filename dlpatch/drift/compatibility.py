"""Decides whether every call, patch and override still fits a seam whose signature changed."""

import ast
import inspect
from collections.abc import Iterator
from inspect import Parameter, Signature

from dlpatch.base.signatures import after_first, find_rejected_call
from dlpatch.drift.dependencies import Dependency, Seam
from dlpatch.drift.source import signatures

__all__ = ["incompatibilities"]

# In these places a class gets another name, by which it may be called. Elsewhere it is only compared, or
# handed back to the engine.
_GIVES_ANOTHER_NAME = (ast.ClassDef, ast.Assign, ast.AnnAssign, ast.IfExp, ast.Return)


def incompatibilities(seam: Seam, old_texts: tuple[str, ...], new_texts: tuple[str, ...]) -> list[str]:
    """Describes each call, patch or override that fitted the old signatures and does not fit the new."""
    pairs = [(old, new) for old in old_texts for new in new_texts]
    if len(old_texts) == len(new_texts):
        pairs = list(zip(old_texts, new_texts, strict=True))
    return list(
        dict.fromkeys(problem for old, new in pairs for problem in _incompatibilities(seam, old, new))
    )


def _incompatibilities(seam: Seam, old_text: str, new_text: str) -> Iterator[str]:
    old, new = signatures.read(old_text), signatures.read(new_text)
    if old is None or new is None:
        if seam.roles != {"imported"} and old_text != new_text:
            yield "it is another kind of object"
        return
    calls = _own_calls(seam, old_text)
    if signatures.is_async(old_text) != signatures.is_async(new_text):
        yield "its callers no longer fit"
    elif calls is None:
        if find_rejected_call(old, new) or _shifts(old, new):
            yield "not every call of the old signature fits the new one"
    else:
        yield from (
            f"the pack's call `{ast.unparse(c)}` no longer fits" for c in calls if _breaks(c, old, new)
        )
    has_new_parameter = bool(new.parameters.keys() - old.parameters.keys())
    for dependency in seam.dependencies:
        own = _signature_of(dependency)
        # A signature that was always narrower than the engine's fails only if the engine added a parameter.
        if (
            own
            and (call := find_rejected_call(new, own))
            and (has_new_parameter or not find_rejected_call(old, own))
        ):
            owner = (
                "the pack's override" if dependency.override or not dependency.patch else dependency.patch.id
            )
            yield f"{owner} does not accept {call}"


def _own_calls(seam: Seam, old_text: str) -> list[ast.Call] | None:
    """Returns the pack's calls of a name that it only imports and calls, or None if any call may occur."""
    if seam.roles != {"imported"}:
        return None
    is_class, own_name = old_text.startswith("class"), seam.name.rpartition(":")[2]
    calls = []
    for use in (dependency.use for dependency in seam.dependencies):
        if not use or not use.node or use.name.parts[-1] != own_name:  # the import, or `Class.member`
            continue
        if isinstance(call := use.parent, ast.Call) and call.func is use.node:
            if any(isinstance(a, ast.Starred) for a in call.args) or any(not k.arg for k in call.keywords):
                return None
            calls.append(call)
        elif not is_class or isinstance(use.parent, _GIVES_ANOTHER_NAME):
            return None
    return calls if calls or is_class else None


def _shifts(old: Signature, new: Signature, count: int | None = None) -> bool:
    """Tells whether one of the first `count` positional arguments now goes to another parameter."""
    before, after = signatures.positional_names(old), signatures.positional_names(new)
    if any(p.kind is Parameter.VAR_POSITIONAL for p in old.parameters.values()):
        before = before + [""] * len(after)
    pairs = list(zip(before, after, strict=False))[:count]
    return any(was != now and (was in after or now in before or not was) for was, now in pairs)


def _breaks(call: ast.Call, old: Signature, new: Signature) -> bool:
    def binds(signature: Signature) -> bool:
        try:
            signature.bind(*call.args, **{str(keyword.arg): None for keyword in call.keywords})
        except TypeError:
            return False
        return True

    return binds(old) and (not binds(new) or _shifts(old, new, len(call.args)))


def _signature_of(dependency: Dependency) -> Signature | None:
    if dependency.override:
        return signatures.read(dependency.override)
    if not dependency.patch or dependency.role not in ("wrapped", "replaced"):
        return None
    function = dependency.patch.function
    try:
        signature = inspect.signature(
            getattr(function, "fget", None) or getattr(function, "__func__", function)
        )
    except (TypeError, ValueError):
        return None
    return after_first(signature) if dependency.role == "wrapped" else signature
