"""Attention with sinks, on A2 and A3."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.kernels.contracts import AttentionSpec, Batch, SinkAttention
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.ascend.kernels.attention import FusedPagedAttention

__all__ = ["FusedSinkAttention"]


class FusedSinkAttention(SinkAttention):
    obeys_tree_mask = True

    """Makes the calls of plain attention, each with the sinks."""

    def __init__(self, spec: AttentionSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._plain = FusedPagedAttention(spec, limits)

    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        return FusedPagedAttention.unsupported(spec)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        sinks: Tensor,
        batch: Batch,
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        if reason := self._plain.unfit_step(batch, key_cache):
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, sinks, batch)
        return self._plain.attend(query, key, value, key_cache, value_cache, batch, sinks)
