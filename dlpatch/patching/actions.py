"""Runs and undoes the patches that are actions: setups and models."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dlpatch.errors import PatchError
from dlpatch.packs.patch import ModelRegistry, Patch, Undo
from dlpatch.patching.attributes import resolve
from dlpatch.patching.failures import function_raised

__all__ = ["Actions"]


class Actions:
    """Keeps track of the setups and models that have run, so that each runs once and can be undone."""

    def __init__(self) -> None:
        # For each patch: the function that undoes it and, for a model, the registry that it went into.
        self._done: dict[Patch, tuple[Undo | None, object]] = {}

    def is_applied(self, patch: Patch) -> bool:
        return patch in self._done

    def undo_all_but(self, wanted: Iterable[Patch]) -> None:
        kept = set(wanted)
        for patch in reversed([patch for patch in self._done if patch not in kept]):
            undo, _ = self._done.pop(patch)
            if undo is not None:
                undo()

    def run_setups(self, patches: Iterable[Patch]) -> None:
        for patch in sorted(patches, key=lambda patch: (patch.order, patch.id)):
            if patch.kind == "setup" and patch not in self._done:
                self._run(patch, None, patch.function)

    def register_models(self, models: ModelRegistry, patches: Iterable[Patch]) -> None:
        """Registers the models, again if a reload has made a new registry. Its module must be imported."""
        for patch in patches:
            if patch.kind == "model":
                owner, name, _ = resolve(patch.id, models.target)
                holder = getattr(owner, name)
                if patch not in self._done or self._done[patch][1] is not holder:
                    self._run(patch, holder, models.register, holder, patch.target.module, patch.function)

    def _run(self, patch: Patch, holder: object, action: Callable[..., object], *arguments: object) -> None:
        # It is marked as done first, because the action may import a module, which leads back here.
        self._done[patch] = (None, holder)
        try:
            undo = action(*arguments)
        except BaseException as error:
            self._done.pop(patch, None)
            if isinstance(error, PatchError) or not isinstance(error, Exception):
                raise
            culprit = "Its @pack.setup function" if patch.kind == "setup" else "The model registry"
            raise function_raised(patch, culprit, error) from error
        self._done[patch] = (undo if callable(undo) else None, holder)
