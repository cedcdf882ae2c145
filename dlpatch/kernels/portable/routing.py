"""The choice of each token's experts, in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.portable.base import Portable, dense, padded, warps_for

__all__ = ["KERNELS"]

_MOST_EXPERTS = 8192


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, weights: tl.tensor, ids: tl.tensor, stride: tl.tensor,
    scale: tl.tensor, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, TWO_BEST: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """Holds a token's scores with a row for each group. The lowest index wins a tie."""
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    expert, inside = group[:, None] * MEMBERS + member, (group[:, None] < GROUPS) & (member < MEMBERS)
    given = tl.load(logits + token * stride + expert, inside, -float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(given - tl.max(given))
        scores /= tl.sum(scores)
    else:
        scores = 1 / (1 + tl.exp(-given))
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, inside, 0.0)
    merits = tl.where(inside, merits, -float("inf"))
    if TOP_GROUPS < GROUPS:
        of_group = tl.max(merits, 1)
        if TWO_BEST:
            best = tl.min(tl.where(merits == of_group[:, None], member, WIDTH), 1)
            of_group += tl.max(tl.where(member == best[:, None], -float("inf"), merits), 1)
        own, others = of_group[:, None], of_group[None, :]
        is_ahead = (others > own) | ((others == own) & (group[None, :] < group[:, None]))
        merits = tl.where(tl.sum(is_ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS, merits, -float("inf"))
    choice = tl.arange(0, CHOICES)
    chosen, shares = tl.zeros([CHOICES], tl.int32), tl.zeros([CHOICES], tl.float32)
    for turn in range(TOP_K):
        # A row of NaN, as padding may be, has no best expert, and must still name one that exists.
        winner = tl.min(tl.where(inside & (merits == tl.max(merits)), expert, GROUPS * MEMBERS - 1))
        is_winner = inside & (expert == winner)
        chosen = tl.where(choice == turn, winner, chosen)
        shares = tl.where(choice == turn, tl.sum(tl.where(is_winner, scores, 0.0)), shares)
        merits = tl.where(is_winner, -float("inf"), merits)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(weights + token * TOP_K + choice, shares * scale, choice < TOP_K)
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)


class MoeRouting(Portable, contracts.MoeRouting):
    @classmethod
    def too_large(cls, spec: contracts.RoutingSpec) -> str | None:
        if spec.experts > _MOST_EXPERTS or spec.top_groups < spec.groups > 128:
            return f"the Triton kernel chooses among at most {_MOST_EXPERTS} experts in 128 groups"
        return None

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec, logits = self.spec, dense(logits)
        weights = logits.new_empty(len(logits), spec.top_k, dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        groups = spec.groups if spec.top_groups < spec.groups else 1
        members = spec.experts // groups
        if len(logits):
            _route[(len(logits),)](
                logits, None if bias is None else dense(bias), weights, ids, logits.stride(0),
                float(spec.scale), groups, members, spec.top_groups, spec.top_k, spec.scoring == "softmax",
                spec.biased and members > 1, spec.renormalize,
                padded(groups), padded(members), padded(spec.top_k),
                num_warps=warps_for(padded(spec.experts)),
            )  # fmt: skip
        return weights, ids


KERNELS = (MoeRouting,)
