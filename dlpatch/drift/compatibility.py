"""Decides whether each call, patch and override fits the signature that a seam has in a release."""

import inspect
from collections.abc import Iterator
from inspect import Parameter, Signature

from dlpatch.base.signatures import after_first, find_rejected_call, receiver_unnamed, without_annotations
from dlpatch.drift.reach import code_of
from dlpatch.drift.seams import Dependency, Seam
from dlpatch.drift.source import signatures
from dlpatch.drift.source.reader import MODULE, VALUE, Reader, Reading
from dlpatch.drift.usage.records import Call
from dlpatch.packs.patch import Patch

__all__ = ["why_broken", "why_unfit"]


def why_unfit(seam: Seam, dependency: Dependency, reader: Reader) -> str | None:
    """Says why a patch would fail when its target is imported. These are the rules of `patching`."""
    new, patch, usage = reader.read(seam.name), dependency.patch, dependency.usage
    if usage and usage.kind == "built" and usage.signature:
        return _first(_rejects(seam, new, text, usage.signature, "what it builds") for text in new.signatures)
    if not patch or dependency.role not in ("wrapped", "replaced", "built"):
        return None
    if new.only_on_instances:
        return "it is an attribute of instances, so the class has nothing to patch"
    is_class = all(text.startswith("class") for text in new.signatures)
    if is_class and patch.kind == "wrap":
        return "it is a class, and only a function, method or property can be wrapped"
    if (
        is_class
        and (patch.kind == "replace" or _builds_class(seam))
        and (subclasses := reader.subclasses_beside(seam.name))
    ):
        return f"{', '.join(subclasses)} would keep the old base class"
    if patch.kind == "build":
        return None
    if new.signatures in ((VALUE,), (MODULE,)) and not new.is_computed:
        return "it is a value, not a function, method or property"
    own = _text_of(patch)
    return _first(
        _other_kind(patch, new, text) or (own and _rejects(seam, new, text, own, patch.id))
        for text in new.signatures
    )


def why_broken(seam: Seam, dependency: Dependency, old_texts: tuple[str, ...], new: Reading) -> str | None:
    """Says why a dependency that fitted the old signatures does not fit the new ones."""
    pairs = [(old, now) for old in old_texts for now in new.signatures]
    if len(old_texts) == len(new.signatures):
        pairs = list(zip(old_texts, new.signatures, strict=True))
    return _first(_why_broken(seam, dependency, old, now, new) for old, now in pairs if old != now)


def _first(reasons: Iterator[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _why_broken(
    seam: Seam, dependency: Dependency, old_text: str, new_text: str, reading: Reading
) -> str | None:
    old, new = signatures.read(old_text), signatures.read(new_text)
    usage, patch = dependency.usage, dependency.patch
    call = usage and usage.call
    if old is None or new is None:
        may_be_callable = new is None and (reading.is_computed or new_text != VALUE)
        is_only_named = usage and (usage.kind == "imported" or may_be_callable)
        return None if is_only_named or dependency.role == "imported" else "it is another kind of object"
    is_async = signatures.is_async(new_text)
    turned = signatures.is_async(old_text) != is_async
    if call:
        if turned and call.result == ("used" if is_async else "awaited"):
            return f"`{call.text}` {'does not await it' if is_async else 'awaits it'}"
        return f"`{call.text}` no longer fits" if _breaks(call, old, new) else None
    if dependency.role in ("watched", "used") and not usage:
        is_broken = turned or find_rejected_call(old, new) or _shifts(old, new)
        return "not every call of the old signature fits the new one" if is_broken else None
    own_text = (
        _text_of(patch) if patch and dependency.role in ("wrapped", "replaced") else usage and usage.signature
    )
    if not own_text or not (own := signatures.read(own_text)):
        return None
    owner = patch.id if patch else "the override" if dependency.role == "overridden" else "the replacement"
    if turned and dependency.role != "wrapped":
        return f"{owner} is {'not ' if is_async else ''}async"
    # A signature that was always narrower than the engine's fails only if the engine added a parameter.
    if rejected := _newly_rejected(*(_as_called(seam, reading, each) for each in (old, new, own))):
        return f"{owner} does not accept {rejected}"
    named = [name for name in signatures.positional_names(own) if name in old.parameters]
    if _shifts(old, new, len(signatures.positional_names(own))) and len(named) > 1:
        return f"{owner} takes its arguments in the old order"
    gone = [name for name in named[_has_receiver(seam, reading) :] if name not in new.parameters]
    return f"{owner} expects `{gone[0]}`" if gone and dependency.role == "wrapped" else None


def _newly_rejected(old: Signature, new: Signature, own: Signature) -> str | None:
    if not find_rejected_call(old, own):
        return find_rejected_call(new, own)
    added = [name for name in new.parameters if name not in old.parameters and name not in own.parameters]
    dropped = [name for name in old.parameters if name not in new.parameters and name in own.parameters]
    return find_rejected_call(new, own) if added or dropped else None


def _has_receiver(seam: Seam, reading: Reading) -> bool:
    is_function = not any(text.startswith("class") for text in reading.signatures)
    return "." in seam.name.partition(":")[2] and is_function and "static" not in reading.traits


def _as_called(seam: Seam, reading: Reading, signature: Signature) -> Signature:
    return receiver_unnamed(signature) if _has_receiver(seam, reading) else signature


def _rejects(seam: Seam, reading: Reading, text: str, own_text: str, owner: str) -> str | None:
    wanted, own = signatures.read(text), signatures.read(own_text)
    # The constructor of a base class in another distribution cannot be read.
    is_unknown = "disguised" in reading.traits or text == signatures.write("class", signatures.ANY_ARGUMENTS)
    if wanted is None or own is None or is_unknown:
        return None
    call = find_rejected_call(_as_called(seam, reading, wanted), _as_called(seam, reading, own))
    return call and f"{owner} does not accept {call}"


def _other_kind(patch: Patch, reading: Reading, text: str) -> str | None:
    function = code_of(patch.function)
    if (
        not inspect.isfunction(function)
        or not text.startswith(("def", "async"))
        or "disguised" in reading.traits
    ):
        return None
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    own = is_async, inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    wanted = signatures.is_async(text), "generator" in reading.traits
    fits = own == wanted or (not any(own) and (patch.kind == "wrap" or not wanted[0]))
    return None if fits else f"{patch.id} is not the same kind of function"


def _builds_class(seam: Seam) -> bool:
    return any(dependency.usage and dependency.usage.kind == "built" for dependency in seam.dependencies)


def _text_of(patch: Patch) -> str | None:
    """Returns the signature with which the engine calls a patch."""
    try:
        function = patch.function
        signature = inspect.signature(
            getattr(function, "fget", None) or getattr(function, "__func__", function)
        )
    except (TypeError, ValueError):
        return None
    taken = after_first(signature) if patch.kind == "wrap" else signature
    if taken is None:
        return "def(takes_original_first, /, *, and_so_on)"
    parameters = without_annotations(taken).parameters.values()
    return signatures.write(
        "def", [p if p.default is p.empty else p.replace(default=None) for p in parameters]
    )


def _shifts(old: Signature, new: Signature, count: int | None = None) -> bool:
    """Tells whether one of the first `count` positional arguments now goes to another parameter."""
    before, after = signatures.positional_names(old), signatures.positional_names(new)
    if any(p.kind is Parameter.VAR_POSITIONAL for p in old.parameters.values()) and before[1:]:
        before = before + [""] * len(after)
    pairs = list(zip(before, after, strict=False))[:count]
    return any(was != now and (was in after or now in before or not was) for was, now in pairs)


def _breaks(call: Call, old: Signature, new: Signature) -> bool:
    def binds(signature: Signature) -> bool:
        bind = signature.bind_partial if call.forwards or call.is_opaque else signature.bind
        try:
            bind(*[None] * call.positional, **dict.fromkeys(call.keywords))
        except TypeError:
            return False
        return True

    if not binds(old):
        return False
    if not binds(new) or _shifts(old, new, call.positional):
        return True
    return call.is_opaque and not call.forwards and _may_break(call, old, new)


def _may_break(call: Call, old: Signature, new: Signature) -> bool:
    """Tells whether arguments that the source does not show could fit the old signature alone."""
    shown = {*signatures.positional_names(new)[: call.positional], *call.keywords}
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in new.parameters.values())
    stars = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = [p.name for p in new.parameters.values() if p.default is p.empty and p.kind not in stars]
    hidden = list(old.parameters.values())[call.positional :]
    gone = [p.name for p in hidden if p.name not in new.parameters and p.kind not in stars]
    return any(name not in shown and name not in old.parameters for name in required) or bool(
        gone and not takes_any
    )
