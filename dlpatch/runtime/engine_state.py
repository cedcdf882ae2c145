"""The states that an engine goes through in one process, and the events that move it between them."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlpatch.errors import DlpatchError
    from dlpatch.runtime.selection import Selection

__all__ = ["TRANSITIONS", "Engine", "EngineState", "Event"]


class EngineState(Enum):
    """The state says whether the engine's patches are in effect, and what its next import does."""

    #: Imports of the engine are left alone.
    REVERTED = auto()
    #: No patch is in effect. The next import selects and checks the patches.
    ARMED = auto()
    #: `apply` has selected and checked the patches, and the engine's import has not begun.
    SELECTED = auto()
    #: Each selected patch is applied, or will be when its module is imported.
    ACTIVE = auto()
    #: An earlier selection stays in effect. The next import selects and checks again.
    STALE = auto()
    #: `apply` raised after the engine was imported. The caller knows, so imports go on without a new try.
    APPLY_FAILED = auto()
    #: A built-in patch failed at its module's import. Every import of the engine raises that error.
    FAILED = auto()


class Event(Enum):
    """An event is something that may change an engine's state."""

    #: dlpatch was imported, `apply` was called, or a parent process has the engine armed.
    ARM = auto()
    #: The patches passed their checks before the engine's import began.
    SELECT = auto()
    #: The patches passed their checks during or after the engine's import.
    ACTIVATE = auto()
    #: A pack or a patch was declared for the engine.
    DECLARE = auto()
    #: An activation failed, and the last confirmed selection is back.
    ROLL_BACK = auto()
    #: `apply` raised, and the engine is imported.
    APPLY_RAISES = auto()
    #: A built-in patch failed at its module's import.
    BUILT_IN_PATCH_FAILS = auto()
    REVERT = auto()


_WAITING = (EngineState.ARMED, EngineState.SELECTED)
_IN_EFFECT = (EngineState.ACTIVE, EngineState.STALE, EngineState.APPLY_FAILED, EngineState.FAILED)

#: The state that each event leads to, by the present state. A state that is not listed stays as it is.
TRANSITIONS: dict[Event, dict[EngineState, EngineState]] = {
    Event.ARM: {EngineState.REVERTED: EngineState.ARMED},
    Event.SELECT: {EngineState.ARMED: EngineState.SELECTED, **dict.fromkeys(_IN_EFFECT, EngineState.ACTIVE)},
    Event.ACTIVATE: dict.fromkeys(_WAITING + _IN_EFFECT, EngineState.ACTIVE),
    Event.DECLARE: {EngineState.SELECTED: EngineState.ARMED, **dict.fromkeys(_IN_EFFECT, EngineState.STALE)},
    Event.ROLL_BACK: {EngineState.SELECTED: EngineState.ARMED, EngineState.ACTIVE: EngineState.STALE},
    Event.APPLY_RAISES: dict.fromkeys((EngineState.ARMED, EngineState.STALE), EngineState.APPLY_FAILED),
    Event.BUILT_IN_PATCH_FAILS: dict.fromkeys(_IN_EFFECT, EngineState.FAILED),
    Event.REVERT: dict.fromkeys(EngineState, EngineState.REVERTED),
}


class Engine:
    """Holds what this process knows about one engine: its state, its selection and its errors."""

    def __init__(self, state: EngineState) -> None:
        self.state = state
        self.selection: Selection | None = None
        #: The selection to roll back to. One that is made for a late pack is tentative, and never kept here.
        self.confirmed: Selection | None = None
        #: `status` shows these.
        self.errors: list[DlpatchError] = []
        #: Every import raises this in the state FAILED.
        self.fatal_error: DlpatchError | None = None
        #: For each import that was under way when a patch failed, the error to raise at its end.
        #: An engine that catches the first error thus meets it again.
        self.errors_to_repeat: dict[str, DlpatchError] = {}

    @property
    def is_in_effect(self) -> bool:
        """Tells whether the selected patches are applied as their modules are imported."""
        return self.state in _IN_EFFECT

    def handle(self, event: Event) -> None:
        """Moves to the state that the event leads to, and drops what that state must not hold."""
        if event is Event.REVERT:
            self.clear_errors()
        # A selection that was only waiting must not come into effect through a failure.
        if event is Event.REVERT or (event is Event.APPLY_RAISES and not self.is_in_effect):
            self.selection = self.confirmed = None
        self.state = TRANSITIONS[event].get(self.state, self.state)

    def roll_back(self, state: EngineState, confirmed: Selection | None) -> None:
        """Goes back to the state and the selection from before an activation that failed."""
        self.state = state
        self.selection = self.confirmed = confirmed
        self.handle(Event.ROLL_BACK)

    def clear_errors(self) -> None:
        self.errors = []
        self.errors_to_repeat = {}
