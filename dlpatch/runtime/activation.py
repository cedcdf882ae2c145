"""Selects and applies each armed engine's patches as its modules are imported."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from _dlpatch_entry import CHILD_STATE_VARIABLE
from dlpatch.base import plugins
from dlpatch.base.import_end import when_imported
from dlpatch.base.modules import is_importing, within
from dlpatch.env import logger
from dlpatch.errors import DlpatchError, PatchError
from dlpatch.packs import declarations, registry
from dlpatch.patching.import_hook import ImportHook
from dlpatch.runtime.children.launchers import Launchers
from dlpatch.runtime.children.process import Process
from dlpatch.runtime.engine_state import Engine, EngineState, Event
from dlpatch.runtime.host_settings import HostSettings

if TYPE_CHECKING:
    from dlpatch.packs.patch import Patch
    from dlpatch.runtime.patcher import Patcher
    from dlpatch.runtime.selection import Selection
    from dlpatch.vendors.registry import Choice

__all__ = ["Runtime", "runtime"]

_LOCK_TIMEOUT_SECONDS = 30.0


class Runtime:
    """Keeps the state of every engine in this process, and listens to the import hook.

    What only an engine's import needs is imported inside the methods, so that `import dlpatch` is cheap.
    """

    def __init__(self) -> None:
        self.process = Process()
        self.hook = ImportHook(self)
        #: A tool such as the command line patches nothing. `status` then reports what would be patched.
        self.is_passive = False
        self._launchers = Launchers(self.worker_variables)
        self._host_settings = HostSettings()
        self._engines: dict[str, Engine] = {}
        # The state of an engine that is not known yet.
        self._initial_state = EngineState.REVERTED
        # The modules that a selected patch waits for. They may lie outside the engine.
        self._target_modules: set[str] = set()
        self._selecting_depth = 0
        # The engines that a pack imported while it was being loaded, and that are activated afterwards.
        self._deferred: set[str] = set()
        self._patcher: Patcher | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._renew_lock)
        declarations.listeners.append(self._on_declaration)

    @property
    def patcher(self) -> Patcher:
        if self._patcher is None:
            from dlpatch.runtime.patcher import Patcher

            self._patcher = Patcher(self.hook.is_ready)
        return self._patcher

    @property
    def selections(self) -> dict[str, Selection]:
        """Returns the selection of each engine that has one, in effect or not."""
        return {name: engine.selection for name, engine in list(self._engines.items()) if engine.selection}

    def engine(self, name: str) -> Engine:
        return self._engines.get(name) or self._engines.setdefault(name, Engine(self._initial_state))

    def is_armed(self, name: str) -> bool:
        return self.engine(name).state is not EngineState.REVERTED

    def arm_all(self, but: Collection[str] = ()) -> None:
        """Arms every engine, also those that are not known yet, and reverts the ones in `but`."""
        with self._locked():
            self._initial_state = EngineState.ARMED
            for name in set(self._engines).difference(but):
                self.engine(name).handle(Event.ARM)
            self.revert(but)

    def revert_all(self) -> None:
        """Reverts every engine, also those that are not known yet."""
        with self._locked():
            self._initial_state = EngineState.REVERTED
            self.revert(list(self._engines))

    def revert(self, names: Collection[str]) -> None:
        """Removes the patches of these engines, and leaves their imports alone from now on."""
        with self._locked():
            for name in names:
                self.engine(name).handle(Event.REVERT)
            if self._patcher is not None:
                self._patcher.withdraw(self._in_effect())

    def apply(self, names: list[str], choice: Choice | None) -> None:
        """Arms and activates the engines, for the vendor if one is given. If one fails, all roll back."""
        with self._locked():
            shared_before = self.process.state.copy()
            before = {name: (engine.state, engine.confirmed) for name, engine in list(self._engines.items())}
            try:
                if choice is not None:
                    self.process.set_choice(choice)
                for name in names:
                    self.engine(name).handle(Event.ARM)
                self.publish()
                # Other engines' patches may have been selected for another vendor.
                for name in dict.fromkeys([*names, *(self.selections if choice else ())]):
                    self.activate(name)
            except BaseException:
                self.process.state = shared_before
                for name, engine in list(self._engines.items()):
                    engine.roll_back(*before.get(name, (self._initial_state, None)))
                    if name in names and name in sys.modules:
                        engine.handle(Event.APPLY_RAISES)
                self._restore_patches()
                self.publish()
                raise

    def load_requested_packs(self) -> None:
        """Imports the packs that entry points and DLPATCH_PACKS name. Raises `DlpatchError`."""
        with self.selecting():
            self.process.load_packs(None)

    def select(self, name: str, *, check: bool = True, tentative: bool = False) -> Selection:
        """Loads an engine's packs, selects its patches and checks them. It applies nothing.

        A tentative selection is made while more packs may be on their way, so a pattern in DLPATCH_ENABLE or
        DLPATCH_DISABLE need not match yet. Raises `DlpatchError`.
        """
        from dlpatch.runtime import checks, loading
        from dlpatch.runtime.selection import Selection, select_patches

        with self.selecting():
            self.process.load_packs(name)
            selection = Selection(name, self.process.choice_for(name))
            loading.load_built_in_packs(selection)
            if check and not tentative:
                self.process.check_patterns()
            select_patches(selection)
            if check:
                checks.check(selection, self.process.state)
            return selection

    def activate(self, name: str, *, import_begins: bool = False, tentative: bool = False) -> None:
        """Selects the engine's patches again and applies those that can be. On an error, nothing stays."""
        from dlpatch.runtime import startup_log

        with self._locked():
            engine = self.engine(name)
            state_before = engine.state
            try:
                engine.selection = selection = self.select(name, tentative=tentative)
                self._follow_imports()
                engine.handle(Event.ACTIVATE if import_begins or name in sys.modules else Event.SELECT)
                self.patcher.reconcile(self._in_effect())
            except BaseException as error:
                if isinstance(error, DlpatchError):
                    engine.errors = [error]
                engine.roll_back(state_before, engine.confirmed)
                self._restore_patches()
                raise
            if engine.state is not EngineState.FAILED:
                engine.clear_errors()
            if not tentative:
                engine.confirmed = selection
            startup_log.log_selection(selection, self.process.state.logged_lines)
            self.publish()
            while self._deferred and not self._selecting_depth:
                if (other := self._deferred.pop()) in sys.modules and self._needs_activation(other):
                    self.activate(other)

    def reapply(self) -> None:
        """Takes every patch off and puts it on again."""
        with self._locked():
            self.patcher.withdraw([])
            self.patcher.reconcile(self._in_effect())

    def publish(self, *, keep_hook: bool = True) -> None:
        """Brings the import hook, the environment and the children's state in line with the armed engines."""
        driven = (selection.vendor for selection in self.selections.values() if selection.uses_adapter)
        self._host_settings.update(next(driven, None), self.process.state)
        arms_new_engines = self._initial_state is EngineState.ARMED
        is_needed = self.process.publish(
            self._reverted(), has_selection=bool(self.selections), arms_new_engines=arms_new_engines
        )
        self._launchers.switch(is_needed)
        if is_needed or (keep_hook and arms_new_engines):
            self.hook.install()
        else:
            self.hook.remove()

    def worker_variables(self) -> dict[str, str]:
        """Returns the variables that give a Ray worker on any machine the patches of this process."""
        from dlpatch.runtime.children import ray

        if CHILD_STATE_VARIABLE not in os.environ:
            return {}
        selections = self.selections
        for name in self.process.armed_engines:
            if name not in selections and plugins.is_installed(name):
                # The engine may never be imported. If it is, that import runs the checks and raises.
                with contextlib.suppress(DlpatchError):
                    selections[name] = self.select(name, check=False)
        return ray.worker_variables(self.process.state_for_children(self._reverted()), selections.values())

    @contextlib.contextmanager
    def selecting(self) -> Iterator[None]:
        """Keeps packs that load inside it from activating an engine, by a declaration or by an import."""
        with self._locked():
            self._selecting_depth += 1
            try:
                yield
            finally:
                self._selecting_depth -= 1

    # The import hook calls the next five methods, which `import_hook.Listener` describes.

    def wants(self, name: str) -> bool:
        return name in self._target_modules or name in Launchers.MODULES or bool(self._engines_of(name))

    def before_import(self, name: str) -> None:
        for engine_name in self._engines_of(name):
            engine = self.engine(engine_name)
            if engine.state is EngineState.FAILED and engine.fatal_error is not None:
                raise engine.fatal_error
            if self._needs_activation(engine_name):
                with self._locked():
                    if self._selecting_depth:
                        self._deferred.add(engine_name)
                    elif self._needs_activation(engine_name):
                        self.activate(engine_name, import_begins=True)

    def after_import(self, name: str) -> None:
        if name in Launchers.MODULES:
            self._launchers.wrap(name)
        for engine in map(self.engine, self._engines_of(name)):
            if name in engine.errors_to_repeat:
                raise engine.errors_to_repeat.pop(name)
        if self._patcher is not None:
            self._patcher.attributes.rebind_aliases(name)
            if name in self._target_modules:
                self._patch_module(name)

    def import_failed(self, name: str) -> None:
        for engine in map(self.engine, self._engines_of(name)):
            engine.errors_to_repeat.pop(name, None)

    def run_as_script(self, name: str) -> None:
        for selection in self._in_effect():
            for patch in selection.patches:
                if selection.waits_for(patch) == name:
                    logger.warning("%s does not reach the copy of %s that runs as __main__.", patch.id, name)

    def _needs_activation(self, name: str) -> bool:
        state = self.engine(name).state
        if state is EngineState.APPLY_FAILED:
            return name not in sys.modules
        is_waiting = state in (EngineState.ARMED, EngineState.SELECTED, EngineState.STALE)
        return is_waiting and not plugins.is_namesake(name)

    def _patch_module(self, module: str) -> None:
        """Applies the patches that waited for a module which has just run."""
        with self._locked():
            try:
                self.patcher.patch_module(module, self._in_effect())
            except BaseException as error:
                for name in {patch.engine for patch in self._withdraw_failed(error, module)}:
                    if isinstance(error, PatchError):
                        self._record_failure(name, error)
                raise
            for name, selection in self.selections.items():
                if not (engine := self.engine(name)).errors:
                    continue
                applied = {patch.id for patch in selection.patches if self.patcher.is_applied(patch)}
                engine.errors = [
                    error
                    for error in engine.errors
                    if not (isinstance(error, PatchError) and applied.issuperset(error.patch_ids))
                ]

    def _record_failure(self, name: str, error: PatchError) -> None:
        """Remembers that a patch failed at its module's import, so that the engine cannot ignore it."""
        engine = self.engine(name)
        engine.errors.append(error)
        built_in = (pack for pack in registry.packs(name) if registry.is_built_in(pack.module))
        # An engine must not start with only a part of its adapter.
        if any(patch.id in error.patch_ids for pack in built_in for patch in pack.patches):
            engine.fatal_error = error
            engine.handle(Event.BUILT_IN_PATCH_FAILS)
        for module in list(sys.modules):
            if within(module, name) and not self.hook.is_ready(module):
                engine.errors_to_repeat[module] = error

    def _restore_patches(self) -> None:
        """Makes the applied patches those of the selections that were rolled back to."""
        if self._patcher is not None:
            self._patcher.withdraw(self._in_effect())
            # Brings back what the failed selection had dropped. A patch that was failing before still fails.
            try:
                self._patcher.reconcile(self._in_effect())
            except PatchError as error:
                self._withdraw_failed(error, None)

    def _withdraw_failed(self, error: BaseException, module: str | None) -> list[Patch]:
        """Removes and returns the patches that the error names, and all patches of the failed module."""
        ids = getattr(error, "patch_ids", ())
        failed = [
            patch
            for selection in self._in_effect()
            for patch in selection.patches
            if patch.id in ids or (module is not None and selection.waits_for(patch) == module)
        ]
        self.patcher.withdraw(self._in_effect(), without=failed)
        return failed

    def _on_declaration(self, pack: declarations.DeclaredPack, module: str) -> None:
        is_built_in = registry.is_built_in(pack.module) and registry.is_built_in(module)
        if is_built_in or not self.is_armed(pack.engine):
            return
        self.engine(pack.engine).handle(Event.DECLARE)
        self.publish()
        if self._selecting_depth or not self._is_in_use(pack.engine):
            return
        # A pack is applied whole, when the module that declares it has run.
        if not when_imported(pack.module if is_importing(pack.module) else module, self._apply_late_packs):
            self._apply_late_packs(module)

    def _apply_late_packs(self, module: str) -> None:
        from dlpatch.runtime import startup_log

        for name in sorted(self._engines):
            if self.engine(name).state in (EngineState.ARMED, EngineState.STALE) and self._is_in_use(name):
                try:
                    self.activate(name, tentative=True)
                except DlpatchError as error:
                    # `apply` and the engine's next import raise it; the pack's own import is not at fault.
                    line = f"The patches declared after {name} was imported are not applied. {error}"
                    startup_log.log_once(logging.ERROR, line, self.process.state.logged_lines)

    def _is_in_use(self, name: str) -> bool:
        is_imported = sys.modules.get(name) is not None and not plugins.is_namesake(name)
        return is_imported or self.engine(name).selection is not None

    def _follow_imports(self) -> None:
        """Makes the hook report the selected patches' modules, also those that are being imported now."""
        self._target_modules = self._target_modules | {
            module
            for selection in self.selections.values()
            for module in map(selection.waits_for, selection.patches)
            if module is not None
        }
        self.hook.install()
        for name in list(sys.modules):
            if is_importing(name) and self.wants(name):
                self.hook.follow(name)

    def _engines_of(self, module: str) -> list[str]:
        return [name for name in self.process.armed_engines if within(module, name)]

    def _reverted(self) -> list[str]:
        return [name for name in self.process.engines() if not self.is_armed(name)]

    def _in_effect(self) -> list[Selection]:
        return [selection for name, selection in self.selections.items() if self.engine(name).is_in_effect]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        # The holder may be waiting to import a module that this thread is importing. Going on then is the
        # same as the nested call that a single thread would make.
        lock = self._lock
        acquired = lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        if not acquired:
            logger.warning(
                "The thread %s waited %g s for another thread to finish patching, and goes on without the "
                "lock. To avoid the wait, import the engine before starting threads that import it.",
                threading.current_thread().name,
                _LOCK_TIMEOUT_SECONDS,
            )
        try:
            yield
        finally:
            if acquired:
                lock.release()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


runtime = Runtime()
