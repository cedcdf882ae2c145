"""Computes the value of one attribute under its patches. It writes nothing."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from dlpatch.errors import PatchError, patch_error
from dlpatch.packs.patch import Patch
from dlpatch.patching import call_log, closures
from dlpatch.patching.binding import Binding, inherited_original, unbind
from dlpatch.patching.compatibility import check_compatible
from dlpatch.patching.failures import conflict, function_raised

__all__ = ["Approve", "OriginalAttribute", "compose"]

#: It is given a replacement's patch, the original and the new value, and may raise `PatchError`.
Approve = Callable[[Patch, Any, Any], None]


@dataclass(eq=False)
class OriginalAttribute:
    """Describes an attribute as it was before any patch."""

    owner: Any
    name: str
    original: Any
    inherited: bool
    #: The module and qualified name under which pickle will find the patched value.
    pickle_name: tuple[str, str] | None
    #: What each `build` returned, since it runs once.
    built: dict[Patch, Any] = field(default_factory=dict)


def compose(
    attribute: OriginalAttribute,
    patches: Sequence[Patch],
    is_engine_code: Callable[[str], bool],
    approve: Approve,
) -> Any:
    """Nests the wrappers, by order and id, around the replacement or the original. Raises `PatchError`."""
    replacements = sorted((patch for patch in patches if patch.kind != "wrap"), key=lambda patch: patch.id)
    if len(replacements) > 1:
        raise conflict(replacements)
    value = _replacement(attribute, replacements[0]) if replacements else attribute.original
    if replacements and isinstance(attribute.original, type) and value is not attribute.original:
        _check_not_subclassed(attribute.original, value, replacements[0], is_engine_code)
    if replacements:
        pair = ((each, unbind(each, attribute.owner, attribute.name)) for each in (attribute.original, value))
        approve(replacements[0], *(binding.function if binding else each for each, binding in pair))
    wrappers = sorted((patch for patch in patches if patch.kind == "wrap"), key=lambda p: (p.order, p.id))
    if not wrappers:
        return value
    binding = _binding_to_wrap(attribute, value, wrappers[0])
    function = like = binding.function
    if attribute.inherited and not replacements:
        function = inherited_original(binding, attribute.owner, attribute.name)
    for patch in reversed(wrappers):
        # Callers know only the engine's signature, whatever a replacement adds to it.
        reference = unbind(attribute.original, attribute.owner, attribute.name) if replacements else None
        check_compatible(
            patch, patch.function, (reference or binding).function, has_receiver=binding.has_receiver
        )
        function = like = closures.wrapped(call_log.logged(patch, patch.function), function, like, patch.id)
        _set_pickle_name(function, attribute)
    return binding.rebuild(function)


def _replacement(attribute: OriginalAttribute, patch: Patch) -> Any:
    if patch.kind == "add":
        return _added(attribute, patch)
    binding = unbind(attribute.original, attribute.owner, attribute.name)
    if patch.kind == "build":
        return _built(attribute, patch, binding)
    if binding is None:
        raise _not_callable(patch, attribute.original)
    new = unbind(patch.function, attribute.owner, attribute.name)
    replacement = new.function if new else patch.function
    check_compatible(patch, replacement, binding.function, has_receiver=binding.has_receiver)
    return binding.rebuild(_under_original_name(attribute, patch, replacement, binding.function))


def _added(attribute: OriginalAttribute, patch: Patch) -> Any:
    binding = unbind(patch.function, attribute.owner, attribute.name)
    if binding is None or not inspect.isfunction(binding.function):
        return patch.function
    function = _under_original_name(attribute, patch, binding.function, binding.function)
    function.__name__ = attribute.name
    return binding.rebuild(function)


def _built(attribute: OriginalAttribute, patch: Patch, binding: Binding | None) -> Any:
    if binding is not None and binding.is_getter:
        binding = None
    original = binding.function if binding else attribute.original
    if patch not in attribute.built:
        try:
            value = patch.function(original)
        except PatchError:
            raise
        except Exception as error:
            raise function_raised(patch, "Its @pack.build function", error) from error
        if value is None and callable(original):
            raise patch_error(
                [patch.id],
                patch.target,
                "Its @pack.build function returned None.",
                "Return the replacement value.",
            )
        attribute.built[patch] = value
    value = attribute.built[patch]
    if value is original:
        return attribute.original
    if isinstance(value, type) and isinstance(original, type):
        check_compatible(patch, value, original, has_receiver=False)
        return _under_original_name(attribute, patch, value, original)
    if binding and inspect.isfunction(value):
        if inspect.isroutine(original):
            check_compatible(patch, value, original, has_receiver=binding.has_receiver)
        return binding.rebuild(_under_original_name(attribute, patch, value, original))
    if hasattr(type(value), "__set_name__") and isinstance(attribute.owner, type):
        value.__set_name__(attribute.owner, attribute.name)
    return value


def _under_original_name(attribute: OriginalAttribute, patch: Patch, new: Any, original: Any) -> Any:
    """Returns `new` under the original's name, so that it can be pickled."""
    if isinstance(new, type):
        if "<locals>" in new.__qualname__:
            new.__name__ = getattr(original, "__name__", attribute.name)
            new.__module__, new.__qualname__ = attribute.pickle_name or (
                original.__module__,
                original.__qualname__,
            )
        return new
    logged = call_log.logged(patch, new)
    wanted, offered = closures.function_kind(original), closures.function_kind(new)
    if isinstance(logged, FunctionType) and logged is new and wanted in (offered, "plain"):
        result = closures.renamed_copy(logged, original)
    else:
        result = closures.forward(logged, like=original, label=patch.id)
    _set_pickle_name(result, attribute)
    return result


def _set_pickle_name(function: Any, attribute: OriginalAttribute) -> None:
    if attribute.pickle_name is not None:
        function.__module__, function.__qualname__ = attribute.pickle_name


def _binding_to_wrap(attribute: OriginalAttribute, value: Any, patch: Patch) -> Binding:
    binding = unbind(value, attribute.owner, attribute.name)
    if binding is None:
        raise _not_callable(patch, value)
    if isinstance(value, type):
        raise patch_error(
            [patch.id],
            patch.target,
            "The target is a class, and only a function, method or property can be wrapped.",
            f"Wrap {patch.target}.__init__, or use pack.build.",
        )
    return binding


def _check_not_subclassed(
    original: type, new: object, patch: Patch, is_engine_code: Callable[[str], bool]
) -> None:
    def engine_subclasses() -> list[str]:
        new_bases = getattr(new, "__mro__", ())
        subclasses: list[type] = type.__subclasses__(original)
        return sorted(
            f"{subclass.__module__}:{subclass.__qualname__}"
            for subclass in subclasses
            if subclass not in new_bases
            and is_engine_code(subclass.__module__)
            and not _is_earlier_replacement(subclass, original)
        )

    # A failed import or a reload leaves dead classes behind until they are collected.
    if engine_subclasses():
        gc.collect()
    if names := engine_subclasses():
        raise patch_error(
            [patch.id],
            patch.target,
            f"The engine has already subclassed it, and {', '.join(names)} would keep the old base class.",
            "Patch its methods instead, or import dlpatch before the engine.",
        )


def _is_earlier_replacement(subclass: type, original: type) -> bool:
    """Tells whether the subclass is an earlier replacement, which took the original's name."""
    return (subclass.__module__, subclass.__qualname__) == (original.__module__, original.__qualname__)


def _not_callable(patch: Patch, value: object) -> PatchError:
    return patch_error(
        [patch.id],
        patch.target,
        f"The target is a value of type {type(value).__name__}, not a function, method or property.",
        "Use pack.build for other values.",
    )
