from math import inf, nan

import torch

from dlpatch.engines.shared.requests.failures import NO_TOKEN_LEFT, NOT_FINITE, mark, set_aside


def test_only_rows_without_a_distribution_are_set_aside():
    logits = torch.tensor([[1, -inf], [nan, 1], [1, inf], [-inf, -inf]])
    assert set_aside(logits).tolist() == [False, True, True, True]
    assert logits.tolist() == [[1, -inf], [0, 0], [0, 0], [0, 0]]


def test_a_temperature_may_overflow_a_row():
    assert set_aside(torch.full((2, 3), 1e36), torch.tensor([[1.0], [1e-5]])).tolist() == [False, True]


def test_logits_that_are_not_finite_are_the_first_cause():
    not_finite, no_token_left = torch.tensor([[False, True, False], [False, True, True]])
    assert mark(torch.tensor([5, 6, 7]), not_finite, no_token_left).tolist() == [5, NOT_FINITE, NO_TOKEN_LEFT]
