"""Sampling in plain torch. Grammar bitmasks need xgrammar, so the engine suite tests them."""

import pytest
import torch

from dlpatch.engines.shared import sampling
from dlpatch.kernels import contracts
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.ops import noise
from dlpatch.kernels.ops.sampling import draw_among

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]


def logits(rows=1):
    return torch.tensor([PROBABILITIES] * rows).log()


def reference(contract, scores):
    return contract(contracts.SamplingSpec(dtype=torch.float32, vocabulary=scores.shape[1]), Limits())


def draw(scores, seeds, positions):
    return reference(contracts.Draw, scores)(scores, torch.tensor(seeds), torch.tensor(positions))


def keep_top_k(scores, top_k):
    reference(contracts.TopKTopP, scores)(scores, top_k, None)


def keep_top_p(scores, top_p):
    reference(contracts.TopKTopP, scores)(scores, None, top_p)


def kept(scores):
    return [row.isfinite().nonzero().flatten().tolist() for row in scores]


@pytest.mark.parametrize(
    ("keep", "values", "expected"),
    [
        (keep_top_k, [2, 5, 1], [[1, 3], [0, 1, 2, 3, 4], [1]]),
        (keep_top_p, [0.01, 0.6, 0.8, 1], [[1], [1, 3], [1, 3, 4], [0, 1, 2, 3, 4]]),
        (sampling.keep_min_p, [1, 0.5, 0.2, 0], [[1], [1, 3], [0, 1, 3, 4], [0, 1, 2, 3, 4]]),
    ],
)
def test_each_row_is_truncated_by_its_own_value(keep, values, expected):
    scores = logits(len(values))
    keep(scores, torch.tensor(values))
    assert kept(scores) == expected


def test_top_k_keeps_ties():
    scores = torch.tensor([[1.0, 3.0, 2.0, 2.0]])
    keep_top_k(scores, torch.tensor([2]))
    assert kept(scores) == [[1, 2, 3]]


def test_top_p_finds_a_nucleus_of_thousands_of_tokens():
    scores = -torch.arange(4000.0)[None] / 4000
    expected = int((scores.double().softmax(-1).cumsum(-1) < 0.75).sum()) + 1
    keep_top_p(scores, torch.tensor([0.75]))
    assert expected > 2000 and kept(scores) == [list(range(expected))]


def test_only_the_repetition_penalty_counts_the_prompt():
    row = torch.tensor([4.0, -4.0, 4.0, 4.0, 4.0])
    # 99 stands for an image placeholder, which lies outside the vocabulary.
    sampling.penalise(row, [0, 1, 99], [2, 2, 3], repetition=2, frequency=0.5, presence=0.25)
    assert row.tolist() == [2, -8, 2 - 1.25, 2 - 0.75, 4]


def test_each_token_is_drawn_by_its_probability_and_none_that_is_ruled_out():
    # Some share a group, some have the same place in theirs, and the last group is not full.
    rows, tokens = 4000, [0, 5, 256, 261, 599]
    scores = torch.full((rows, 600), -torch.inf)
    scores[:, tokens] = logits()
    counts = draw(scores, [7] * rows, range(rows)).bincount()[tokens]
    assert counts.sum() == rows and (counts / rows).tolist() == pytest.approx(PROBABILITIES, abs=0.025)


def test_a_token_depends_on_the_seed_and_the_position_but_not_on_the_row():
    seeds, positions = [1, 1, 11, 11, -1, 2**32 + 1], [1, 11, 1, 11, 1, 1]
    tokens = draw(torch.zeros(6, 50_000), seeds, positions).tolist()
    assert len(set(tokens)) == 6 and draw(torch.zeros(1, 50_000), [11], [1]).tolist() == [tokens[2]]


def test_drawing_among_the_best_tokens_gives_the_same_token():
    scores = torch.randn(200, 3000, generator=torch.Generator().manual_seed(0))
    best, tokens = scores.topk(40)
    keep_top_k(scores, torch.full((200,), 40))
    among = draw_among(best.softmax(-1), tokens, torch.arange(200), torch.full((200,), 9))
    assert among.tolist() == draw(scores, range(200), [9] * 200).tolist()


@pytest.mark.parametrize("varies", ["seed", "high half of the seed", "position", "column"])
def test_the_noise_is_uniform_and_neighbours_are_independent(varies):
    count, bins = 1 << 18, 32
    steps, fixed = torch.arange(count), torch.full((count,), 5)
    seeds = {"seed": steps, "high half of the seed": steps << 32}.get(varies, fixed)
    columns = (steps if varies == "column" else fixed)[:, None]
    numbers = noise.uniforms(noise.random_words(seeds, steps if varies == "position" else fixed, columns))[
        :, 0
    ]
    assert numbers.min() > 0 and numbers.max() < 1
    pairs = (numbers.view(-1, 2) * bins).long() @ torch.tensor([bins, 1])
    expected = len(pairs) / bins**2
    chi_square = ((pairs.bincount(minlength=bins**2) - expected) ** 2 / expected).sum()
    # It has the mean 1023 and the standard deviation 45.
    assert 840 < chi_square < 1210


@pytest.mark.parametrize(("error", "most_changed"), [(1e-4, 0), (0.03, 8)], ids=["float32", "bfloat16"])
def test_rounding_seldom_changes_a_token_of_a_real_vocabulary(error, most_changed):
    """Nearly every token is so unlikely that the error in a cumulative sum would be larger than its share."""
    rows, generator = 100, torch.Generator().manual_seed(0)
    scores, noise = torch.randn(2, 1, 151_936, generator=generator)
    first, second = (
        draw(one.expand(rows, -1), range(rows), [0] * rows)
        for one in (2 * scores, 2 * scores + error * noise)
    )
    assert (first != second).sum() <= most_changed
