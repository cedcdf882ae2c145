"""Reads the attributes that targets name, without binding them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from dlpatch.base.modules import within
from dlpatch.packs.patch import Patch, Target
from dlpatch.patching.failures import no_attribute

__all__ = ["ABSENT", "is_definition", "module_names", "own_value", "pickle_name", "resolve"]

ABSENT: Any = object()


def resolve(patch_id: str, target: Target, *, may_be_absent: bool = False) -> tuple[Any, str, Any]:
    """Returns the owner, name and unbound value of a target in an imported module. Raises `PatchError`."""
    owner: Any = sys.modules[target.module]
    *holders, name = target.path.split(".")
    for holder in holders:
        if not hasattr(owner, holder):
            raise no_attribute(patch_id, target, owner, holder)
        owner = getattr(owner, holder)
    if isinstance(owner, type):
        value = next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), ABSENT)
    else:
        value = getattr(owner, name, ABSENT)
    if value is ABSENT and not may_be_absent:
        raise no_attribute(patch_id, target, owner, name)
    return owner, name, value


def own_value(owner: Any, name: str) -> Any:
    """Returns what the owner itself holds under the name, ignoring its class and its bases."""
    if hasattr(owner, "__dict__") and (name in vars(owner) or not _is_slot(owner, name)):
        return vars(owner).get(name, ABSENT)
    return getattr(owner, name, ABSENT)


def _is_slot(owner: Any, name: str) -> bool:
    return not isinstance(owner, type) and inspect.isdatadescriptor(getattr(type(owner), name, None))


def is_definition(value: Any) -> bool:
    """Tells whether the value is a function, also a decorated one, or a class. Only those have aliases."""
    if inspect.ismethod(value) or not callable(value):
        return False
    return isinstance(value, type) or inspect.isroutine(value) or hasattr(value, "__name__")


def pickle_name(patch: Patch, owner: Any, name: str, value: Any) -> tuple[str, str] | None:
    """Returns the module and qualified name for pickle to find the patched value under.

    None means that the original's own name will lead to it.
    """
    if isinstance(owner, type):
        return owner.__module__, f"{owner.__qualname__}.{name}"
    module, qualname = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    is_rebound = isinstance(module, str) and within(module, patch.engine)
    if is_rebound and dict(module_names(str(module))).get(qualname) is value:
        return None
    return patch.target.module, patch.target.path


def module_names(module_name: str) -> Sequence[tuple[str, Any]]:
    """Returns the names that an imported module defines, with their values."""
    module = sys.modules.get(module_name)
    if not issubclass(type(module), ModuleType):
        return ()
    # vars() would make a lazy module load.
    return list(object.__getattribute__(module, "__dict__").items())
