"""Cutting off the unlikely tokens, and drawing one of the rest. Neither reference waits for the device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.ops import noise

__all__ = ["Draw", "SamplingSpec", "TopKTopP", "draw_among", "keep_top_k"]

# About the square root of a large vocabulary.
_GROUP = 256


@dataclass(frozen=True, kw_only=True)
class SamplingSpec(Spec):
    """The logits are float32 whatever `dtype` is."""

    vocabulary: int


def keep_top_k(logits: Tensor, top_k: Tensor, max_k: int | None) -> Tensor:
    """Does the first half of `TopKTopP`, in place."""
    width = logits.shape[-1]
    best, counts = logits.topk(min(max_k or width, width)).values, top_k[:, None].long()
    cutoff = best.gather(-1, counts.clamp(max=best.shape[-1]) - 1)
    return logits.masked_fill_(logits < cutoff.masked_fill_(counts >= width, -torch.inf), -torch.inf)


class TopKTopP(Op[SamplingSpec]):
    """Returns float32 logits [rows, vocabulary], with minus infinity for the tokens that are cut off.

    top_k, int32 [rows] from 1 to the vocabulary, keeps that many tokens and any tied with the last. Of those,
    top_p, float32 [rows], keeps the fewest whose share reaches it, at least one, and may break a tie. Either
    may be None. If max_k is given, each top_k is at most that, or else the whole vocabulary.
    """

    name = "top_k_top_p"
    overwrites = ("logits",)

    def __call__(
        self, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, max_k: int | None = None
    ) -> Tensor:
        if top_k is not None:
            logits = keep_top_k(logits, top_k, max_k)
        if top_p is None:
            return logits
        ordered = logits.sort(descending=True).values
        shares, wanted = ordered.softmax(-1), top_p[:, None]
        is_surplus = (shares.cumsum(-1) - shares >= wanted) & (wanted < 1)
        cutoff = torch.where(is_surplus, ordered[:, :1], ordered).amin(-1, keepdim=True)
        return logits.masked_fill_(logits < cutoff, -torch.inf)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        # Each token that is cut off counts as tied with the last one kept.
        last = result.masked_fill(result == -torch.inf, torch.inf).amin(-1, keepdim=True)
        return [(torch.maximum(result, last) - result.amax(-1, keepdim=True)).exp()]

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        # Rounding may move the cut by a token that is all but tied.
        return 1e-3

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for width in (5003, 67):
            yield from cls.trial(make, SamplingSpec(dtype=make.dtype, vocabulary=width))

    @classmethod
    def trial(cls, make: Inputs, spec: SamplingSpec) -> Cases:
        # The last row cuts off nothing. Some ops need another path for a k above 1024.
        top_k = torch.tensor([1, 5, 40, 2, 1500, spec.vocabulary], dtype=torch.int32).clamp(
            max=spec.vocabulary
        )
        top_p = torch.tensor([0.9, 0.5, 0.95, 1e-9, 1, 1])
        for label, k, p, max_k in [
            ("both, with a bound on k", top_k, top_p, 1500),
            ("top-k", top_k, None, None),
            ("top-p", None, top_p, None),
        ]:
            logits = make.normal(len(top_k), spec.vocabulary, scale=2, dtype=torch.float32)
            logits[1, ::3] = -torch.inf
            yield spec, {"logits": logits, "top_k": k, "top_p": p, "max_k": max_k}, label


class Draw(Op[SamplingSpec]):
    """Draws a token, int64 [rows], from each row of float32 logits. seeds and positions are integers [rows].

    Every kernel uses the same random numbers, so a seed gives the same token on every device. The winner
    has the largest probability divided by an exponential number, so rounding changes it only at a near tie.
    To need few numbers, it draws a group of 256 tokens first, and then one of that group.
    """

    name = "draw"

    def random_words(self, seeds: Tensor, positions: Tensor, count: int) -> Tensor:
        """Returns the first words of each row, in any dtype that holds them to float32's precision."""
        return noise.random_words(seeds, positions, torch.arange(count, device=seeds.device))

    def __call__(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        rows, width = logits.shape
        groups = -(-width // _GROUP)
        numbers = noise.exponentials(self.random_words(seeds, positions, _GROUP + groups))
        probabilities = pad(logits.softmax(-1), (0, groups * _GROUP - width)).view(rows, groups, _GROUP)
        group = (probabilities.sum(-1) / numbers[:, _GROUP:]).argmax(-1)
        members = probabilities[torch.arange(rows, device=logits.device), group]
        return group * _GROUP + (members / numbers[:, :_GROUP]).argmax(-1)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 0.0

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for rows, width, dtype in [(16, 5003, torch.int64), (1, 512, torch.int64), (7, 67, torch.int32)]:
            spec = SamplingSpec(dtype=make.dtype, vocabulary=width)
            yield spec, _draws(make, spec, rows, dtype), f"{rows} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: SamplingSpec) -> Cases:
        yield spec, _draws(make, spec, TRIAL_TOKENS, torch.int64), f"{TRIAL_TOKENS} rows"


def _draws(make: Inputs, spec: SamplingSpec, rows: int, dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        "logits": make.normal(rows, spec.vocabulary, dtype=torch.float32),
        "seeds": make.integers(-(2**62), 2**62, rows, dtype=dtype),
        "positions": make.integers(0, 2**20, rows, dtype=dtype),
    }


def draw_among(probabilities: Tensor, tokens: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws as `Draw` does, given only some tokens of each row in any order. It waits for the device."""
    groups = tokens // _GROUP
    count = int(groups.max()) + 1
    columns = torch.arange(_GROUP + count, device=tokens.device)
    numbers = noise.exponentials(noise.random_words(seeds, positions, columns))
    sums = probabilities.new_zeros(len(tokens), count).scatter_add_(1, groups, probabilities)
    group = (sums / numbers[:, _GROUP:]).argmax(-1, keepdim=True)
    scores = probabilities * (groups == group) / numbers.gather(1, tokens - groups * _GROUP)
    return tokens.gather(1, scores.argmax(-1, keepdim=True))[:, 0]
