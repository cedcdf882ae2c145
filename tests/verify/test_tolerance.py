"""The definition of "the same tokens", and the fit of the attention scale."""

import numpy as np
import pytest

from dlpatch.verify.tolerance import TOLERANCES, fit_scale, shortfalls, tolerance_for

RANDOM = np.random.RandomState(0)


def test_either_side_of_a_near_tie_is_the_same_token():
    scores = np.array([[1.0, 1.00005, 0.0], [3.0, 1.0, 2.7]])
    assert tolerance_for("float32").token_problem(shortfalls(scores, [0, 0])) is None
    assert "the first is number 1" in tolerance_for("float32").token_problem(shortfalls(scores, [0, 2]))
    assert tolerance_for("bfloat16").token_problem(shortfalls(scores, [0, 2])) is None
    assert tolerance_for("bfloat16").token_problem(shortfalls(scores, [0, 1]))


def test_many_small_errors_fail_by_their_median():
    assert "median" in tolerance_for("float16").logprob_problem([0.02] * 8)
    assert tolerance_for("float16").logprob_problem([0.02] * 7) is None


def test_experts_excuse_a_few_large_errors_but_none_in_float32_and_no_nan():
    errors = [0.0] * 95 + [5.0] * 5
    assert tolerance_for("bfloat16", has_experts=True).logprob_problem(errors) is None
    assert tolerance_for("bfloat16", has_experts=True).logprob_problem(errors + [5.0] * 5)
    assert tolerance_for("bfloat16").logprob_problem(errors)
    assert tolerance_for("float32", has_experts=True).logprob_problem(errors)
    assert "not finite" in tolerance_for("bfloat16", has_experts=True).logprob_problem([0.0] * 99 + [np.nan])


def test_the_bounds_widen_with_transformers_own_error_and_never_narrow():
    table = TOLERANCES["float16"]
    assert table.widened([1e-5] * 10) == table
    wide = table.widened([0.01] * 9 + [-0.1])
    assert (wide.margin, wide.median, wide.worst) == pytest.approx((0.3, 0.02, 0.3))
    assert table.widened([0.01, np.nan]) == table.widened([np.inf]) == table


def test_rerouted_tokens_in_transformers_do_not_widen_the_bounds():
    tolerance = tolerance_for("bfloat16", has_experts=True)
    assert tolerance.widened([0.01] * 97 + [9.0] * 3) == tolerance


@pytest.mark.parametrize("share", [-0.02, 0.0, 0.02])
def test_a_scale_error_is_found_under_larger_noise(share):
    effects, noise = RANDOM.normal(0, 0.03, 8000), RANDOM.normal(0, 0.05, 8000)
    # Rerouted tokens, in the engine and under the wrong scale.
    noise[:200], effects[100:300] = 3.0, 2.0
    fit = fit_scale(effects * share / 0.02 + noise, effects)
    assert fit.error == pytest.approx(share, abs=0.003)
    assert (fit.is_wrong, fit.limit) == (share != 0, 0.01)


def test_noise_that_could_hide_a_scale_error_raises_the_limit():
    effects, noise = np.repeat(RANDOM.normal(0, 0.01, 40), 100), np.repeat(RANDOM.normal(0, 0.1, 40), 100)
    fit = fit_scale(noise, effects, groups=np.repeat(np.arange(40), 100))
    assert not fit.is_wrong and fit.limit > 5 * fit_scale(noise, effects).limit > 0.02
    assert fit_scale(noise, effects * 0).limit == np.inf
