"""The state of this process: which engines are armed, and what happens as their modules are imported."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dlpatch.base.import_end import when_imported
from dlpatch.base.modules import is_importing, within
from dlpatch.errors import DlpatchError, PatchError
from dlpatch.packs import declarations, registry
from dlpatch.patching.import_hook import ImportHook
from dlpatch.runtime import startup_log
from dlpatch.runtime.children import launchers
from dlpatch.runtime.children.process import Family
from dlpatch.runtime.failures import Failures

if TYPE_CHECKING:
    from dlpatch.packs.patch import Patch
    from dlpatch.runtime.patcher import Patcher
    from dlpatch.runtime.selection import Selection

__all__ = ["Runtime", "runtime"]

_LOCK_PATIENCE_SECONDS = 30


class Runtime:
    def __init__(self) -> None:
        self.family = Family()
        self.hook = ImportHook(self)
        #: What applies to each active engine.
        self.selections: dict[str, Selection] = {}
        self.failures = Failures()
        #: The command line examines packs and engines, and patches nothing in itself.
        self.is_passive = False
        # The selections to go back to: a pack that is declared late counts only once it has proved sound.
        self._settled: dict[str, Selection] = {}
        self._begun: set[str] = set()
        self._stale: set[str] = set()
        # Imported engines whose `apply` raised. The caller knows, and may go on without the patches.
        self._excused: set[str] = set()
        self._watched: set[str] = set()
        self._selecting = 0
        # Engines that a pack imported while it was being loaded.
        self._missed: set[str] = set()
        self._patcher: Patcher | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._renew_lock)
        declarations.listeners.append(self._declared)

    @property
    def patcher(self) -> Patcher:
        if self._patcher is None:
            from dlpatch.runtime.patcher import Patcher

            self._patcher = Patcher(self.hook.is_ready)
        return self._patcher

    def activate(self, engine: str, *, begins: bool = False, tentative: bool = False) -> None:
        """Selects the engine's patches anew and applies those that can be. On an error, nothing stays."""
        with self._locked():
            was_begun = engine in self._begun
            self._excused.discard(engine)
            try:
                self.selections[engine] = selection = self._select(engine, tentative)
                if begins or engine in sys.modules:
                    self._begun.add(engine)
                self._follow_imports()
                self._stale.discard(engine)
                self.patcher.reconcile(self._live())
            except BaseException as error:
                self._roll_back(engine, was_begun, error)
                raise
            self.failures.clear(engine)
            if not tentative:
                self._settled[engine] = selection
            startup_log.announce(selection, self.family.heritage.said)
            self.publish()
            while self._missed and not self._selecting:
                if (other := self._missed.pop()) in sys.modules and self._is_due(other):
                    self.activate(other)

    def deactivate(self, engine: str) -> None:
        with self._locked():
            self.selections.pop(engine, None)
            self._settled.pop(engine, None)
            self.failures.clear(engine)
            self._begun.discard(engine)
            self._stale.discard(engine)
            if self._patcher is not None:
                self._patcher.withdraw(self._live())

    def reapply(self) -> None:
        """Takes every patch off and puts it on again."""
        with self._locked():
            self.patcher.withdraw([])
            self.patcher.reconcile(self._live())

    def publish(self, *, keep_hook: bool = True) -> None:
        """Brings the import hook and what children inherit in line with the armed engines."""
        is_needed = self.family.publish(has_active_engine=bool(self.selections))
        launchers.reach_children(is_needed)
        if is_needed or (keep_hook and self.family.heritage.armed):
            self.hook.install()
        else:
            self.hook.remove()

    @contextlib.contextmanager
    def selecting(self) -> Iterator[None]:
        """While packs load, their declarations and their imports of an engine activate nothing."""
        with self._locked():
            self._selecting += 1
            try:
                yield
            finally:
                self._selecting -= 1

    @contextlib.contextmanager
    def transaction(self, engines: list[str]) -> Iterator[None]:
        """Takes back the activations inside it, also those that succeeded, if it ends in an error."""
        with self._locked():
            settled, begun = dict(self._settled), set(self._begun)
            try:
                yield
            except BaseException:
                self._stale.update(self.selections)
                self._excused.update(engine for engine in engines if engine in sys.modules)
                self._settled, self.selections, self._begun = settled, dict(settled), begun
                self._restore()
                self.publish()
                raise

    def wants(self, name: str) -> bool:
        return name in self._watched or name in launchers.MODULES or bool(self._engines_of(name))

    def before_import(self, name: str) -> None:
        for engine in self._engines_of(name):
            self.failures.raise_if_fatal(engine)
            if self._is_due(engine):
                with self._locked():
                    if self._selecting:
                        self._missed.add(engine)
                    elif self._is_due(engine):
                        self.activate(engine, begins=True)
            # A finder that was put before ours could load the engine's other modules unseen.
            self.hook.install()

    def after_import(self, name: str) -> None:
        if name in launchers.MODULES:
            launchers.imported(name)
        if name in self.failures.enclosing:
            raise self.failures.enclosing.pop(name)
        if self._patcher is None:
            return
        self._patcher.attributes.rebind_aliases(name)
        if name in self._watched:
            with self._locked():
                self._patcher.attributes.forget(name)
                try:
                    self._patcher.reconcile(self._live())
                except BaseException as error:
                    for engine in {patch.engine for patch in self._withdraw_failed(error, name)}:
                        if isinstance(error, PatchError):
                            self.failures.record(engine, error, self.hook.is_ready)
                    raise
                for engine, selection in self.selections.items():
                    self.failures.forget_mended(
                        engine, {p.id for p in selection.patches if self.patcher.is_applied(p)}
                    )

    def import_failed(self, name: str) -> None:
        self.failures.enclosing.pop(name, None)

    def run_as_script(self, name: str) -> None:
        for selection in self._live():
            startup_log.warn_of_script(selection, name)

    def _is_due(self, engine: str) -> bool:
        if engine in self._excused and engine in sys.modules:
            return False
        return engine not in self._begun or engine in self._stale

    def _select(self, engine: str, tentative: bool) -> Selection:
        from dlpatch.runtime import selection
        from dlpatch.runtime.children import ray

        with self.selecting():
            self.family.load_packs(engine)
            result = selection.select(engine, self.family.choice_for(engine))
            if not tentative:
                self.family.check_patterns()
            ray.check_against_driver(result, self.family.heritage)
            selection.check(result)
            return result

    def _roll_back(self, engine: str, was_begun: bool, error: BaseException) -> None:
        if isinstance(error, DlpatchError):
            self.failures.by_engine[engine] = [error]
        self._stale.add(engine)
        self.selections.pop(engine, None)
        if engine in self._settled:
            self.selections[engine] = self._settled[engine]
        if not was_begun:
            self._begun.discard(engine)
        self._restore()

    def _restore(self) -> None:
        if self._patcher is not None:
            self._patcher.withdraw(self._live())
            # Brings back what the failed selection had dropped. A patch that was failing before still fails.
            try:
                self._patcher.reconcile(self._live())
            except PatchError as again:
                self._withdraw_failed(again, None)

    def _withdraw_failed(self, error: BaseException, module: str | None) -> list[Patch]:
        ids = getattr(error, "patch_ids", ())
        doomed = [
            patch
            for selection in self._live()
            for patch in selection.patches
            if patch.id in ids or (module is not None and selection.waits_for(patch) == module)
        ]
        self.patcher.withdraw(self._live(), without=doomed)
        return doomed

    def _declared(self, pack: declarations.DeclaredPack, module: str) -> None:
        is_ours = registry.is_built_in(pack.module) and registry.is_built_in(module)
        if is_ours or self.is_passive or not self.family.heritage.is_armed(pack.engine):
            return
        self._stale.add(pack.engine)
        self._excused.discard(pack.engine)
        self.publish()
        if self._selecting:
            return
        if pack.engine not in sys.modules and pack.engine not in self.selections:
            return
        # A pack is applied whole, when the module that declares it has run.
        if not when_imported(pack.module if is_importing(pack.module) else module, self._apply_late):
            self._apply_late(module)

    def _apply_late(self, module: str) -> None:
        for engine in sorted(self._stale - self._excused):
            if self.family.heritage.is_armed(engine) and (engine in sys.modules or engine in self.selections):
                try:
                    self.activate(engine, tentative=True)
                except DlpatchError as error:
                    # `apply` and the engine's next import raise it; the pack's own import is not at fault.
                    line = (
                        f"the patches that were declared after {engine} was imported are not applied: {error}"
                    )
                    startup_log.say_once(logging.ERROR, line, self.family.heritage.said)

    def _follow_imports(self) -> None:
        self._watched = {
            module
            for selection in self.selections.values()
            for module in map(selection.waits_for, selection.patches)
            if module is not None
        } | self._watched
        self.hook.install()
        for name in list(sys.modules):
            if is_importing(name) and self.wants(name):
                self.hook.follow(name)

    def _engines_of(self, module: str) -> list[str]:
        return [engine for engine in self.family.armed_engines if within(module, engine)]

    def _live(self) -> list[Selection]:
        return [selection for engine, selection in self.selections.items() if engine in self._begun]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        # The holder may be waiting to import a module that this thread is importing. Going on then is the
        # same as the nested call that a single thread would make.
        lock = self._lock
        acquired = lock.acquire(timeout=_LOCK_PATIENCE_SECONDS)
        try:
            yield
        finally:
            if acquired:
                lock.release()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


runtime = Runtime()
