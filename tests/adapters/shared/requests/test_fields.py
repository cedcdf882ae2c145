import math

import pytest

from dlpatch.engines.shared.requests.fields import is_set, unfit_value, unknown_field

KNOWN = ["prompt", "max_tokens"]


def test_an_unknown_field_is_named_with_the_likely_one():
    message = unknown_field({"prompt": "a", "max_token": 0}, KNOWN, "vLLM", "options.")
    assert "vLLM has no field `options.max_token`" in message and "max_tokens" in message


@pytest.mark.parametrize("body", [{"user": "a"}, {"other": None}, {"n": 1, "presence_penalty": 0.0}])
def test_a_field_that_asks_for_nothing_is_let_through(body):
    assert unknown_field(body, KNOWN, "vLLM") is None


def test_a_field_of_openai_is_refused_unless_it_has_its_default():
    assert "`n`" in unknown_field({"n": 2}, KNOWN, "vLLM")


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (math.inf, "float32"),
        (-1e39, "float32"),
        (2**63, "64 bits"),
        ([1, -(2**63) - 1], "64 bits"),
        ({"a": [math.nan]}, "NaN"),
        ([{"\ud800": 1}], "surrogate"),
    ],
    ids=ascii,
)
def test_a_value_that_nothing_can_hold_is_named(value, problem):
    message = unfit_value({"field": value})
    assert "`field`" in message and problem in message


@pytest.mark.parametrize("value", [2**63 - 1, -(2**63), 1e38, "é😀", [], {"maximum": 1e300}], ids=ascii)
def test_other_values_are_fit(value):
    assert unfit_value({"field": value}) is None


def test_what_counts_as_set():
    assert not any(map(is_set, [None, False, 0, "", {}, [], [None, []]]))
    assert all(map(is_set, [True, 1, "a", {"a": 0}, [0], [None, "a"]]))
