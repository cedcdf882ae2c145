"""The base of a format's reader."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from dlpatch.checkpoints.description import Description
from dlpatch.checkpoints.files import Files
from dlpatch.checkpoints.layer import Layer, Stored

__all__ = ["Reader"]


class Reader:
    """Making one checks the settings, and needs no weights.

    A module is quantised if it has the format's tensors. The settings' lists of skipped modules are not
    needed for that, and the tools do not agree on how their patterns match.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        self.settings = description.settings
        self.check_settings()

    def check_settings(self) -> None:
        """Raises `UnsupportedError` for a key or a value that the reader does not know."""
        raise NotImplementedError

    def layer(self, stored: Stored) -> Layer | None:
        """Returns None if the module has no quantised weight."""
        raise NotImplementedError

    def layers(self, new_stored: Callable[[], Stored]) -> list[Layer]:
        """Returns all that one module holds. A module of stacked experts holds several."""
        layer = self.layer(new_stored())
        return [layer] if layer else []

    def listed(self) -> Iterable[str]:
        """Lists the modules that must be quantised, for a format that names each one."""
        return ()

    def of_drafter(self, files: Files) -> set[str]:
        """Returns the tensors that are in no layer, and that only a drafter reads."""
        return set()

    def renamed(self, tensors: Collection[str]) -> dict[str, str]:
        """Returns the float model's names for tensors that have another here. They replace namesakes."""
        return {}
