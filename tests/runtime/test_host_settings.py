"""A vendor's variables are set while its device is driven, and never over the user's."""

import os
from unittest import mock

import pytest

from dlpatch.runtime.children import ray
from dlpatch.runtime.children.state import ChildState
from dlpatch.runtime.host_settings import HostSettings, describe_variables


class Card:
    releases = 0

    def variables(self, environment):
        return {
            "CARD_POOL": None if "ANY_POOL" in environment else "grow",
            "ANY_POOL": None,
            "CARD_LINK": "fast",
        }

    def release_host(self):
        self.releases += 1


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ, clear=True):
        yield


def present():
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}


def driven(state=None):
    settings, card, state = HostSettings(), Card(), state or ChildState()
    settings.update(card, state)
    return settings, card, state


def test_defaults_fill_the_gaps_and_go_again():
    os.environ["CARD_LINK"] = ""
    settings, card, state = driven()
    settings.update(card, state)
    assert present() == {"CARD_POOL": "grow", "CARD_LINK": ""}
    assert describe_variables(card, state) == [
        {"name": "CARD_POOL", "value": "grow", "set_by": "dlpatch"},
        {"name": "CARD_LINK", "value": "", "set_by": "user"},
    ]
    settings.update(None, state)
    assert (present(), card.releases) == ({"CARD_LINK": ""}, 1)


def test_what_the_user_set_stays_even_if_it_is_the_default_or_came_later():
    os.environ["CARD_POOL"] = "grow"
    settings, _, state = driven()
    os.environ["CARD_LINK"] = "slow"
    settings.update(None, state)
    assert present() == {"CARD_POOL": "grow", "CARD_LINK": "slow"}


def test_a_worker_on_another_machine_gets_the_users_values():
    os.environ.update(CARD_LINK="slow", ANY_POOL="fixed")
    *_, state = driven()
    os.environ.clear()
    settings, card, state = driven(state.copy())
    settings.update(card, state)
    assert present() == {"CARD_LINK": "slow", "ANY_POOL": "fixed"}
    assert {each["set_by"] for each in describe_variables(card, state)} == {"user"}
    settings.update(None, state)
    assert present() == {}


def test_ray_starts_its_workers_with_them():
    os.environ["CARD_LINK"] = "slow"
    *_, state = driven()
    assert ray.worker_variables(state, []).items() >= {("CARD_LINK", "slow"), ("CARD_POOL", "grow")}


def test_a_child_drops_an_inherited_default_that_clashes_with_its_own_setting():
    *_, state = driven()
    os.environ["ANY_POOL"] = "fixed"
    driven(state.copy())
    assert present() == {"CARD_LINK": "fast", "ANY_POOL": "fixed"}


def test_a_state_that_was_rolled_back_still_takes_the_defaults_out():
    settings, *_ = driven()
    settings.update(None, ChildState())
    assert present() == {}
