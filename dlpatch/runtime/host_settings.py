"""Sets the variables that a vendor's libraries should run with, while an adapter drives its device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlpatch.runtime.children.state import ChildState
    from dlpatch.vendors.interface import Vendor

__all__ = ["HostSettings", "describe_variables"]


class HostSettings:
    """Keeps this process's environment in line with the vendor that is driven."""

    def __init__(self) -> None:
        self._vendor: Vendor | None = None
        self._state: ChildState | None = None

    def update(self, vendor: Vendor | None, state: ChildState) -> None:
        """Applies the vendor's settings and records them in `state`. None: no device is driven."""
        if vendor is None and self._vendor is None:
            return
        if self._vendor is not None and self._vendor is not vendor:
            self._vendor.release_host()
        # A Ray worker, or a child of a fork server, has the user's values only from its parent's state.
        handed_down = {} if state is self._state else state.user_variables
        if (
            self._state is not None
        ):  # A roll-back or a new parent replaces the state, but not the environment.
            state.set_variables = {**state.set_variables, **self._state.set_variables}
        self._vendor, self._state = vendor, state
        environment = {**handed_down, **_users_environment(state)}
        defaults = vendor.variables(environment) if vendor else {}
        state.user_variables = {name: environment[name] for name in defaults if name in environment}
        wanted = {name: environment.get(name, default) for name, default in defaults.items()}
        for name, value in state.set_variables.items():
            if os.environ.get(name) == value != wanted.get(name):
                del os.environ[name]
        ours = {name for name, value in state.set_variables.items() if os.environ.get(name) == value}
        state.set_variables = {
            name: value
            for name, value in wanted.items()
            if value is not None and (name in ours or name not in os.environ)
        }
        os.environ.update(state.set_variables)


def describe_variables(vendor: Vendor, state: ChildState) -> list[dict[str, str]]:
    """Returns each of the vendor's variables that an engine runs with, its value and who chose that."""
    environment = {**state.user_variables, **_users_environment(state)}
    return [
        {"name": name, "value": value, "set_by": "user" if name in environment else "dlpatch"}
        for name, default in vendor.variables(environment).items()
        if (value := environment.get(name, default)) is not None
    ]


def _users_environment(state: ChildState) -> dict[str, str]:
    """Returns the environment without the defaults that dlpatch has put into it, here or in a parent."""
    return {
        name: value
        for name, value in os.environ.items()
        if state.set_variables.get(name) != value or state.user_variables.get(name) == value
    }
