"""Model overrides in SGLang's registry, which knows only imported classes."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any


class _LazyModels(dict[str, Any]):
    """Imports an entry of the form `module:Class` when it is looked up."""

    def __getitem__(self, architecture: str) -> Any:
        entry = super().__getitem__(architecture)
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry

    def get(self, architecture: str, default: Any = None) -> Any:
        return self[architecture] if architecture in self else default  # noqa: SIM401

    def __ror__(self, defaults: Any) -> Any:
        return _LazyModels({**defaults, **self})


def override(registry: Any, architecture: str, implementation: str) -> Callable[[], None]:
    """Registers the class, and returns what undoes that."""
    previous = dict.get(registry.models, architecture)
    registry.models = _LazyModels({**registry.models, architecture: implementation})

    def undo() -> None:
        del registry.models[architecture]
        if previous is not None:
            registry.models[architecture] = previous

    return undo
