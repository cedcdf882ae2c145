"""Lets vLLM import beside a torch that is older than its own, as the makers of devices ship.

vLLM hands layer names to its compiler as opaque objects, which torch has from 2.11 on. dlpatch does not
compile, so plain strings serve, as they did in vLLM's own code for these versions of torch.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dlpatch.engines.vllm.pack import pack

_RELEASES = ">=0.34"
_REGISTRY = "torch._library.opaque_object"
_SWITCH = "VLLM_USE_LAYERNAME"
_NEWER_TORCH = "Every vendor has torch 2.11 or later."


def _provide(name: str, **members: object) -> Callable[[], object]:
    """Makes a module of that name importable, and returns what undoes that."""
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members)
    return lambda: sys.modules.pop(name, None)


@pack.setup(
    "torch._opaque_base",
    versions=_RELEASES,
    requires={"torch": "<2.11"},
    reason="vLLM derives its layer names from a class that this torch lacks, and puts them in op schemas.",
    remove_when=_NEWER_TORCH,
)
def plain_layer_names() -> Callable[[], None]:
    before = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = "0"
    withdraw = _provide("torch._opaque_base", OpaqueBase=object)

    def undo() -> None:
        withdraw()
        os.environ.pop(_SWITCH, None)
        os.environ.update({} if before is None else {_SWITCH: before})

    return undo


@pack.setup(
    _REGISTRY,
    versions=_RELEASES,
    requires={"torch": "<2.10"},
    reason="vLLM registers its layer names with a module that this torch lacks.",
    remove_when=_NEWER_TORCH,
)
def no_opaque_registry() -> Callable[[], object]:
    return _provide(_REGISTRY, register_opaque_type=lambda *arguments, **options: None)


@pack.wrap(
    f"{_REGISTRY}:register_opaque_type",
    versions=_RELEASES,
    requires={"torch": ">=2.10,<2.11"},
    reason="vLLM registers its layer names with an option that this torch lacks.",
    remove_when=_NEWER_TORCH,
)
def skip_hoisted_types(original: Callable[..., None], cls: Any, **options: Any) -> None:
    if "hoist" not in options:
        original(cls, **options)
