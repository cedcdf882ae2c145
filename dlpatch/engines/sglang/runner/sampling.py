"""Sampling in plain torch that never waits. SGLang leaves seeds to Triton and to its compiled kernels."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dlpatch.engines.shared.sampling import draw
from dlpatch.kernels.transfer import upload

__all__ = ["SamplingWithoutWaits", "draw_seeded", "draw_seeded_from_sorted", "seed_tensor"]


def draw_seeded(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws one column of each row of `logprobs`. The result is [rows, 1]."""
    return draw(logprobs.float(), seeds, positions)[:, None]


def draw_seeded_from_sorted(
    probabilities: Tensor, token_ids: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Draws tokens, and returns them with their probabilities, which are given in the order of `token_ids`.

    It draws in the order of the vocabulary, as SGLang does when no request of the batch truncates.
    """
    weights = torch.zeros_like(probabilities).scatter_(1, token_ids.long(), probabilities)
    tokens = draw_seeded(weights.log(), seeds, positions)
    return tokens.view(-1).int(), weights.gather(1, tokens).view(-1)


class SamplingWithoutWaits(TorchFunctionMode):
    """Replaces the two calls in SGLang's sampler that wait for the device by ones that do not."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.multinomial and len(args) == 1 and kwargs == {"num_samples": 1}:
            race = torch.empty_like(args[0]).exponential_().clamp_(min=torch.finfo(args[0].dtype).tiny)
            return (args[0] / race).argmax(-1, keepdim=True)
        if func is Tensor.__setitem__:
            target, index, value = args
            is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and index.shape == target.shape
            if is_mask and isinstance(value, float):
                return target.masked_fill_(index, value)
        return func(*args, **kwargs)


def seed_tensor(seeds: list[int | None], device: Any) -> Tensor:
    """Returns the seeds as int64, with a random one in place of each None."""
    # SGLang gives `random` the same seed on every rank, so the ranks agree on the random ones.
    numbers = [random.getrandbits(63) if seed is None else seed % 2**63 for seed in seeds]
    return upload(numbers, torch.device(device), torch.int64)
