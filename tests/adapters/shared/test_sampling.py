"""Sampling in plain torch. Grammar bitmasks need xgrammar, so the engine suite tests them."""

import pytest
import torch

from dlpatch.engines.shared import sampling

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]


def logits(rows=1):
    return torch.tensor([PROBABILITIES] * rows).log()


def kept(scores):
    return [row.isfinite().nonzero().flatten().tolist() for row in scores]


@pytest.mark.parametrize(
    ("keep", "values", "expected"),
    [
        (sampling.keep_top_k, [2, 0, -1, 9], [[1, 3], *[[0, 1, 2, 3, 4]] * 3]),
        (sampling.keep_top_p, [0.01, 0.6, 0.8, 1], [[1], [1, 3], [1, 3, 4], [0, 1, 2, 3, 4]]),
        (sampling.keep_min_p, [1, 0.5, 0.2, 0], [[1], [1, 3], [0, 1, 3, 4], [0, 1, 2, 3, 4]]),
    ],
)
def test_each_row_is_truncated_by_its_own_value(keep, values, expected):
    scores = logits(len(values))
    keep(scores, values)
    assert kept(scores) == expected


def test_top_k_keeps_ties():
    scores = torch.tensor([[1.0, 3.0, 2.0, 2.0]])
    sampling.keep_top_k(scores, [2])
    assert kept(scores) == [[1, 2, 3]]


def test_top_p_finds_a_nucleus_of_thousands_of_tokens():
    scores = -torch.arange(4000.0)[None] / 4000
    expected = int((scores.double().softmax(-1).cumsum(-1) < 0.75).sum()) + 1
    sampling.keep_top_p(scores, [0.75])
    assert expected > 2000 and kept(scores) == [list(range(expected))]


def test_only_the_repetition_penalty_counts_the_prompt():
    row = torch.tensor([4.0, -4.0, 4.0, 4.0, 4.0])
    # 99 stands for an image placeholder, which lies outside the vocabulary.
    sampling.penalise(row, [0, 1, 99], [2, 2, 3], repetition=2, frequency=0.5, presence=0.25)
    assert row.tolist() == [2, -8, 2 - 1.25, 2 - 0.75, 4]


def test_evenly_spread_numbers_draw_each_token_by_its_probability():
    tokens = sampling.draw(logits(100), [(index + 0.5) / 100 for index in range(100)])
    assert tokens.bincount().tolist() == [10, 40, 5, 30, 15]


def test_the_extreme_numbers_never_draw_a_token_that_is_ruled_out():
    scores = torch.tensor([[-torch.inf, 0.0, 0.0, -torch.inf]] * 2)
    assert sampling.draw(scores, [0.0, 1 - 2**-53]).tolist() == [1, 2]


def test_a_number_depends_on_both_the_seed_and_the_position():
    numbers = {sampling.uniform(seed, position) for seed in (1, 11) for position in (1, 11)}
    assert len(numbers) == 4 and sampling.uniform(1, 11) in numbers
