"""Seeded sampling in plain torch, which SGLang leaves to Triton and to its compiled kernels."""

from __future__ import annotations

import random
from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared.sampling import draw

__all__ = ["draw_seeded", "draw_seeded_from_sorted", "seed_tensor"]


def draw_seeded(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws one column of each row of `logprobs`. The result is [rows, 1]."""
    return draw(logprobs.float(), seeds.tolist(), positions.tolist())[:, None]


def draw_seeded_from_sorted(
    probabilities: Tensor, token_ids: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Draws tokens, and returns them with their probabilities, which are given in the order of `token_ids`.

    It draws in the order of the vocabulary, as SGLang does when no request of the batch truncates.
    """
    weights = torch.zeros_like(probabilities).scatter_(1, token_ids.long(), probabilities)
    tokens = draw_seeded(weights.log(), seeds, positions)
    return tokens.view(-1).int(), weights.gather(1, tokens).view(-1)


def seed_tensor(seeds: list[int | None], device: Any) -> Tensor:
    """Returns the seeds as int64, with a random one in place of each None."""
    # SGLang gives `random` the same seed on every rank, so the ranks agree on the random ones.
    numbers = [random.getrandbits(63) if seed is None else seed % 2**63 for seed in seeds]
    return torch.tensor(numbers, dtype=torch.int64, device=device)
