"""Plain-torch forms of what SGLang's sampler leaves to Triton and to its compiled kernels."""

from __future__ import annotations

import random
from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared.sampling import draw, uniform


def draw_seeded(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """[rows, 1] columns of `logprobs`."""
    numbers = [uniform(*row) for row in zip(seeds.tolist(), positions.tolist(), strict=True)]
    return draw(logprobs.float(), numbers)[:, None]


def redraw_seeded(kept: Tensor, token_ids: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens, and their weights, from probabilities in the order of `token_ids`.

    The draw is made in vocabulary order, as it is when no request of the batch truncates.
    """
    weights = torch.zeros_like(kept).scatter_(1, token_ids.long(), kept)
    tokens = draw_seeded(weights.log(), seeds, positions)
    return tokens.view(-1).int(), weights.gather(1, tokens).view(-1)


def seeds_for(wanted: list[int | None], device: Any) -> Tensor:
    # SGLang seeds `random` alike on every rank, so the ranks agree on the fillers.
    seeds = [random.getrandbits(63) if seed is None else seed % 2**63 for seed in wanted]
    return torch.tensor(seeds, dtype=torch.int64, device=device)


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Rules out each token whose bit is clear in `bitmask` [rows, words of 32 tokens]."""
    bits = torch.tensor(
        [1 << bit for bit in range(31)] + [-(1 << 31)], dtype=torch.int32, device=bitmask.device
    )
    barred = (bitmask[:, :, None] & bits == 0).flatten(1)[:, : logits.shape[-1]]
    logits[:, : barred.shape[-1]].masked_fill_(barred, -torch.inf)
