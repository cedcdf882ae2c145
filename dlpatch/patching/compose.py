"""Computes the value of one attribute under its patches. It writes nothing."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from dlpatch.errors import ConflictError, DlpatchError, PatchError, patch_error
from dlpatch.packs.patch import Patch
from dlpatch.patching import call_log, closures
from dlpatch.patching.binding import Binding, take_apart, through_bases
from dlpatch.patching.compatibility import check_fit

__all__ = ["Slot", "compose"]


@dataclass(eq=False)
class Slot:
    """An attribute as it was before any patch."""

    owner: Any
    name: str
    original: Any
    inherited: bool
    #: The module and qualified name under which pickle will find the patched value.
    home: tuple[str, str] | None
    #: What each `build` returned, since it runs once.
    built: dict[Patch, Any] = field(default_factory=dict)


def compose(slot: Slot, patches: Sequence[Patch], is_engine_code: Callable[[str], bool]) -> Any:
    """The wrappers, nested by order and id, around the replacement or the original. Raises `PatchError`."""
    bases = sorted((patch for patch in patches if patch.kind != "wrap"), key=lambda patch: patch.id)
    if len(bases) > 1:
        raise patch_error(
            [patch.id for patch in bases],
            bases[0].target,
            found=f"{len(bases)} replacements, which conflict",
            expected="at most one",
            remedy="Turn one into a wrapper, give them ranges that do not overlap",
            kind=ConflictError,
        )
    value = _base(slot, bases[0]) if bases else slot.original
    if bases and isinstance(slot.original, type) and value is not slot.original:
        _check_not_subclassed(slot.original, value, bases[0], is_engine_code)
    wrappers = sorted((patch for patch in patches if patch.kind == "wrap"), key=lambda p: (p.order, p.id))
    if not wrappers:
        return value
    binding = _callable(slot, value, wrappers[0])
    function = like = binding.function
    if slot.inherited and not bases:
        function = through_bases(binding, slot.owner, slot.name)
    for patch in reversed(wrappers):
        # Callers know only the engine's signature, whatever a replacement adds to it.
        reference = take_apart(slot.original, slot.owner, slot.name) if bases else None
        check_fit(patch, patch.function, (reference or binding).function, has_receiver=binding.has_receiver)
        function = like = closures.wrapped(call_log.counted(patch, patch.function), function, like, patch.id)
        _give_home(function, slot)
    return binding.rebuild(function)


def _base(slot: Slot, patch: Patch) -> Any:
    if patch.kind == "add":
        return _added(slot, patch)
    binding = take_apart(slot.original, slot.owner, slot.name)
    if patch.kind == "build":
        return _built(slot, patch, binding)
    if binding is None:
        raise _not_callable(patch, slot.original)
    new = take_apart(patch.function, slot.owner, slot.name)
    replacement = new.function if new else patch.function
    check_fit(patch, replacement, binding.function, has_receiver=binding.has_receiver)
    return binding.rebuild(_standing_in(slot, patch, replacement, binding.function))


def _added(slot: Slot, patch: Patch) -> Any:
    binding = take_apart(patch.function, slot.owner, slot.name)
    if binding is None or not inspect.isfunction(binding.function):
        return patch.function
    function = _standing_in(slot, patch, binding.function, binding.function)
    function.__name__ = slot.name
    return binding.rebuild(function)


def _built(slot: Slot, patch: Patch, binding: Binding | None) -> Any:
    if binding is not None and binding.is_getter:
        binding = None
    original = binding.function if binding else slot.original
    if patch not in slot.built:
        try:
            value = patch.function(original)
        except PatchError:
            raise
        except Exception as error:
            found = str(error) if isinstance(error, DlpatchError) else repr(error)
            raise _build_failed(patch, f"that its builder raised {found}") from error
        if value is None and callable(original):
            raise _build_failed(patch, "that its builder returned None")
        slot.built[patch] = value
    value = slot.built[patch]
    if value is original:
        return slot.original
    if isinstance(value, type) and isinstance(original, type):
        check_fit(patch, value, original, has_receiver=False)
        return _standing_in(slot, patch, value, original)
    if binding and inspect.isfunction(value):
        if inspect.isroutine(original):
            check_fit(patch, value, original, has_receiver=binding.has_receiver)
        return binding.rebuild(_standing_in(slot, patch, value, original))
    if hasattr(type(value), "__set_name__") and isinstance(slot.owner, type):
        value.__set_name__(slot.owner, slot.name)
    return value


def _standing_in(slot: Slot, patch: Patch, new: Any, original: Any) -> Any:
    """`new` under the original's name, in a way that pickles."""
    if isinstance(new, type):
        if "<locals>" in new.__qualname__:
            new.__name__ = getattr(original, "__name__", slot.name)
            new.__module__, new.__qualname__ = slot.home or (original.__module__, original.__qualname__)
        return new
    counted = call_log.counted(patch, new)
    wanted, offered = closures.nature(original), closures.nature(new)
    if isinstance(counted, FunctionType) and counted is new and wanted in (offered, "plain"):
        result = closures.renamed_copy(counted, original)
    else:
        result = closures.forward(counted, like=original, label=patch.id)
    _give_home(result, slot)
    return result


def _give_home(function: Any, slot: Slot) -> None:
    if slot.home is not None:
        function.__module__, function.__qualname__ = slot.home


def _callable(slot: Slot, value: Any, patch: Patch) -> Binding:
    binding = take_apart(value, slot.owner, slot.name)
    if binding is None:
        raise _not_callable(patch, value)
    if isinstance(value, type):
        raise patch_error(
            [patch.id],
            patch.target,
            found="a class, which a wrapper would turn into a function",
            expected="a function, method or property",
            remedy=f"Wrap {patch.target}.__init__, use pack.build",
        )
    return binding


def _check_not_subclassed(
    original: type, new: object, patch: Patch, is_engine_code: Callable[[str], bool]
) -> None:
    def stranded() -> list[str]:
        ours = getattr(new, "__mro__", ())
        subclasses: list[type] = type.__subclasses__(original)
        return sorted(
            f"{subclass.__module__}:{subclass.__qualname__}"
            for subclass in subclasses
            if subclass not in ours
            and is_engine_code(subclass.__module__)
            and not _is_built(subclass, original)
        )

    # A failed import or a reload leaves dead classes behind until they are collected.
    if stranded():
        gc.collect()
    if names := stranded():
        raise patch_error(
            [patch.id],
            patch.target,
            found=f"that the engine has already subclassed it ({', '.join(names)})",
            expected="a class without subclasses, since they would keep the old base",
            remedy="Patch its methods instead, import dlpatch before the engine",
        )


def _is_built(subclass: type, original: type) -> bool:
    """Whether it is an earlier replacement, which took the original's name."""
    return (subclass.__module__, subclass.__qualname__) == (original.__module__, original.__qualname__)


def _not_callable(patch: Patch, value: object) -> PatchError:
    return patch_error(
        [patch.id],
        patch.target,
        found=f"a value of type {type(value).__name__}",
        expected="a function, method or property",
        remedy="Use pack.build for other values",
    )


def _build_failed(patch: Patch, found: str) -> PatchError:
    return patch_error(
        [patch.id], patch.target, found=found, expected="the new value", remedy="Mend the builder"
    )
