"""Sampling, with no op that runs on the AI CPU."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.ops.noise import MULTIPLIERS, STRIDE
from dlpatch.kernels.ops.sampling import Draw, SamplingSpec, TopKTopP, keep_top_k
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuDraw", "NpuTopKTopP"]


class NpuTopKTopP(TopKTopP):
    @classmethod
    def unsupported(cls, spec: SamplingSpec) -> str | None:
        return unsupported(spec, "npu_top_k_top_p")

    def __call__(
        self, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, max_k: int | None = None
    ) -> Tensor:
        is_old = not limits().filters_by_any_k
        if is_old and top_k is not None:
            # The op would read outside its buffer for a k above 1024, which a row without a limit has.
            logits, top_k = keep_top_k(logits, top_k, max_k), None
        if top_k is None and top_p is None:
            return logits
        kept: Tensor = torch_npu.npu_top_k_top_p(logits, top_p, top_k)
        if is_old:
            # For a small p it may drop even the best token.
            return torch.where(logits == logits.amax(-1, keepdim=True), logits, kept)
        return kept


class NpuDraw(Draw):
    """Computes the reference's hash in int32.

    Every shift runs on the AI CPU, and on 310P so does every bitwise op in int64.
    """

    def random_words(self, seeds: Tensor, positions: Tensor, count: int) -> Tensor:
        low, high = _halves(seeds.long())
        keys = _mix(_low(_mix(low).long() + high.long() * STRIDE))
        keys = _mix(_low(keys.long() + _low(positions.long()).long() * STRIDE))
        columns = _mix(_low(torch.arange(count, device=seeds.device) * STRIDE))
        words = _mix(keys[:, None] ^ columns).float()
        return torch.where(words < 0, words + 2.0**32, words)


def _halves(values: Tensor) -> tuple[Tensor, ...]:
    """Views int64 as its low and its high word. A cast would saturate."""
    return values.contiguous()[..., None].view(torch.int32).unbind(-1)


def _low(values: Tensor) -> Tensor:
    return _halves(values)[0]


def _fold(words: Tensor) -> Tensor:
    # The dividend has 16 significant bits, so the quotient is exact even if the op computes in float32.
    return words ^ ((words & -0x10000) // 0x10000 & 0xFFFF)


def _mix(words: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        words = _low(_fold(words).long() * multiplier)
    return _fold(words)
