"""Sampling in torch. The host can look at values for free, and so seldom sorts the vocabulary."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.ops.sampling import keep_top_k

__all__ = ["KERNELS"]

# Nearly every nucleus lies within this many tokens, and finding them costs a fraction of a full sort.
_LIKELY_NUCLEUS = 1024


class TopKTopP(contracts.TopKTopP):
    def __call__(
        self, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, max_k: int | None = None
    ) -> Tensor:
        width = logits.shape[-1]
        if top_k is not None and (limits := [k for k in top_k.tolist() if k < width]):
            keep_top_k(logits, top_k, max(limits))
        if top_p is None or all(p >= 1 for p in top_p.tolist()):
            return logits
        wanted = top_p[:, None]
        limited = wanted < 1
        probabilities = logits.softmax(-1)
        best = probabilities.topk(min(_LIKELY_NUCLEUS, width)).values
        if (limited & (best.sum(-1, keepdim=True) < wanted)).any():
            best = probabilities.sort(descending=True).values
        last = (best.cumsum(-1) < wanted).sum(-1, keepdim=True).clamp(max=best.shape[-1] - 1)
        return logits.masked_fill_((probabilities < best.gather(-1, last)) & limited, -torch.inf)


class Draw(contracts.Draw):
    """The reference already needs only a few hundred random numbers a row."""


KERNELS = (TopKTopP, Draw)
