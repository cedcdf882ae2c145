"""Tells a listener when modules begin and end their import.

wrapt's post-import hooks are not used: they fire once, cannot be removed, and let a retried import pass.
"""

from __future__ import annotations

import importlib._bootstrap
import importlib.util
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol

from dlpatch.base.import_end import when_imported
from dlpatch.base.modules import is_importing, loaded_spec
from dlpatch.errors import PatchError

__all__ = ["ImportHook", "Listener"]

_IMPORTLIB: Any = importlib._bootstrap


class Listener(Protocol):
    """A listener is told about the imports of the modules that it wants."""

    def wants(self, name: str) -> bool:
        """Tells whether the listener wants to hear of this module."""

    def before_import(self, name: str) -> None:
        """The module is about to run. An error fails its import."""

    def after_import(self, name: str) -> None:
        """The module has run. An error fails its import."""

    def import_failed(self, name: str) -> None:
        """The module, or `after_import`, has raised an error."""

    def run_as_script(self, name: str) -> None:
        """`python -m` is about to run the module as `__main__`, which is no import."""


class ImportHook:
    """This finder finds nothing itself. It wraps the loaders of the modules that the listener wants."""

    belongs_to_dlpatch = True

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._running: set[str] = set()
        self._finishing: set[str] = set()
        self._finding = threading.local()
        self._is_on = False
        # The function with which importlib asks the finders, while ours stands in its place.
        self._search: Any = None

    def install(self) -> None:
        """Puts the hook before all other finders, and keeps it there."""
        self._is_on = True
        self._go_first()
        if self._search is None:
            # Python has no event between another tool's change of `sys.meta_path` and the next import.
            self._search, _IMPORTLIB._find_spec = _IMPORTLIB._find_spec, self._search_from_the_front

    def remove(self) -> None:
        self._is_on = False
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        if _IMPORTLIB._find_spec == self._search_from_the_front:
            _IMPORTLIB._find_spec, self._search = self._search, None

    def _go_first(self) -> None:
        if sys.meta_path[:1] != [self]:
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def _search_from_the_front(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        search = self._search
        # At shutdown `sys.meta_path` is None.
        if self._is_on and sys.meta_path and sys.meta_path[0] is not self and self.listener.wants(name):
            self._go_first()
        return search(name, *arguments, **keywords)

    def is_ready(self, name: str) -> bool:
        """Tells whether the module's code has run to its end."""
        if sys.modules.get(name) is None or name in self._running:
            return False
        return name in self._finishing or not is_importing(name) or _has_run(name)

    def follow(self, name: str) -> None:
        """Reports the end of an import that began before the listener wanted it."""
        if name not in self._running and name not in self._finishing and not _has_run(name):
            when_imported(name, self._finish)
            when_imported(name, self.listener.import_failed, fails=True)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other hooks that ask the rest of the finders come back to this one.
        if not self.listener.wants(name) or name in vars(self._finding):
            return None
        setattr(self._finding, name, True)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if spec.loader is not None and not hasattr(spec.loader, "exec_module"):
                        raise PatchError(
                            f"dlpatch cannot patch {name}, because {type(finder).__qualname__} loads it with "
                            "a loader that has no exec_module. Upgrade the tool that installs that import "
                            "hook."
                        )
                    spec.loader = _Loader(self, spec)  # type: ignore[assignment]
                    return spec
        finally:
            delattr(self._finding, name)
        return None

    def run(self, name: str, loader: Any, module: ModuleType) -> None:
        self._running.add(name)
        try:
            if loader is not None:
                loader.exec_module(module)
        except BaseException:
            self._running.discard(name)
            self.listener.import_failed(name)
            raise
        self._running.discard(name)
        self._finish(name)

    def _finish(self, name: str) -> None:
        parent_name, _, child = name.rpartition(".")
        parent = getattr(sys.modules.get(parent_name), "__dict__", {})
        # A `build` function may use `package.child`, which Python binds only after this returns.
        binds = name in sys.modules and child not in parent
        if binds:
            parent[child] = sys.modules[name]
        self._finishing.add(name)
        try:
            self.listener.after_import(name)
        except BaseException:
            if binds:
                parent.pop(child, None)
            self.listener.import_failed(name)
            raise
        else:
            if is_importing(name):
                loaded_spec(name)._dlpatch_has_run = True  # type: ignore[union-attr]
        finally:
            self._finishing.discard(name)


def _has_run(name: str) -> bool:
    """Tells whether the hook has finished the module. Python still marks it as importing for a moment."""
    return hasattr(loaded_spec(name), "_dlpatch_has_run")


class _Loader:
    """Takes the place of a spec's loader until the module runs, and leaves no trace after."""

    def __init__(self, hook: ImportHook, spec: ModuleSpec) -> None:
        self._hook = hook
        self._spec: Any = spec
        self._loader: Any = spec.loader
        self._listener_knows = False
        self._imported_meanwhile: ModuleSpec | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def get_code(self, name: str) -> Any:
        self._hook.listener.run_as_script(name)
        return self._loader.get_code(name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        # The listener is told before the module is in sys.modules, so that a pack may import the engine.
        before = sys.modules.get(spec.name)
        self._listener_knows = True
        self._hook.listener.before_import(spec.name)
        if sys.modules.get(spec.name) is not before:
            self._imported_meanwhile = loaded_spec(spec.name)
            return sys.modules[spec.name]
        if self._loader is not None:
            return self._loader.create_module(spec)  # type: ignore[no-any-return]
        # Python makes a namespace package's loader along with its module.
        outer, spec.loader = spec.loader, None
        module = importlib.util.module_from_spec(spec)
        self._loader, spec.loader = spec.loader, outer
        return module

    def exec_module(self, module: ModuleType) -> None:
        if self._imported_meanwhile is not None:
            module.__spec__ = self._imported_meanwhile
            return
        if not self._listener_knows:
            self._hook.listener.before_import(self._spec.name)
        if self._spec.loader is self:
            self._spec.loader = self._loader
        if vars(module).get("__loader__") is self:
            module.__loader__ = self._loader
        self._hook.run(self._spec.name, self._loader, module)
