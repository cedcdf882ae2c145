"""DeepSeek-V4's attention: runs of tokens are pooled into one entry, which is both key and value."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.ops.attention import HeadsSpec, level
from dlpatch.kernels.ops.sparse.attention import example_indices, read_chosen
from dlpatch.kernels.transfer import upload

__all__ = ["PartialAttention", "PartialAttentionSpec", "PoolSpec", "PoolTokens"]


@dataclass(frozen=True, kw_only=True)
class PoolSpec(Spec):
    #: The width of an entry.
    size: int
    #: Tokens in a run. Runs are counted from the start of the sequence.
    ratio: int
    #: An entry also pools the run before its own. A token then has a first part for the next entry.
    overlaps: bool = False

    @property
    def width(self) -> int:
        """The values of one token. It has as many gates."""
        return self.size * (1 + self.overlaps)


@dataclass(frozen=True, kw_only=True)
class PartialAttentionSpec(HeadsSpec):
    head_dim: int


class PoolTokens(Op[PoolSpec]):
    """Returns [tokens, size]: an entry for each token that ends a run, and zeros for the others.

    The cache has one head, with a token's values and then its gates, and holds this step already. bias is
    float32 [ratio, width], by the place in a run. Each channel is a mean by the softmax of gate plus bias.
    """

    name = "pool_tokens"
    caches = ("cache",)
    state_kind = state.PagedCache()

    def __call__(self, cache: Tensor, bias: Tensor, batch: Batch) -> Tensor:
        ratio, ends = self.spec.ratio, batch.device_positions
        if batch.static:
            pooled = self._pooled(cache, bias, batch.block_table, ends)
            return pooled.masked_fill((ends % ratio != ratio - 1)[:, None], 0)
        output = cache.new_zeros(len(ends), self.spec.size)
        if found := [
            token for token, position in enumerate(batch.positions) if position % ratio == ratio - 1
        ]:
            tokens = upload(found, cache.device)
            output[tokens] = self._pooled(
                cache, bias, batch.block_table[batch.device_rows[tokens]], ends[tokens]
            )
        return output

    def _pooled(self, cache: Tensor, bias: Tensor, table: Tensor, ends: Tensor) -> Tensor:
        spec = self.spec
        positions = ends[:, None] - torch.arange(
            spec.ratio * (1 + spec.overlaps) - 1, -1, -1, device=ends.device
        )
        rows = state.read(cache, table, positions.clamp(min=0), self.limits.cache_layout)[:, :, 0].float()
        values, gates = rows.unflatten(1, (-1, spec.ratio)).chunk(2, -1)
        runs = values, gates + bias
        if spec.overlaps:
            values, gates = (torch.cat((x[:, 0, :, : spec.size], x[:, 1, :, spec.size :]), 1) for x in runs)
        else:
            values, gates = (x[:, 0] for x in runs)
        shares = gates.masked_fill(positions[..., None] < 0, -torch.inf).softmax(1)
        return torch.sum(shares * values, 1).to(cache.dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = PoolSpec(dtype=make.dtype, size=128, ratio=4, overlaps=True)
        for variant, spec in enumerate([plain, replace(plain, size=24, ratio=16, overlaps=False)]):
            for batch, block_size, label in make.batches(variant):
                yield spec, cls._arguments(make, spec, batch, block_size), label

    @classmethod
    def trial(cls, make: Inputs, spec: PoolSpec) -> Cases:
        block_size = make.limits.block_size(16)
        batch = make.batch([(2 * spec.ratio - 1, 1), (0, spec.ratio + 1)], block_size)
        yield spec, cls._arguments(make, spec, batch, block_size), "a first run and a later one"

    @staticmethod
    def _arguments(make: Inputs, spec: PoolSpec, batch: Batch, block_size: int) -> dict[str, Any]:
        bias = make.normal(spec.ratio, spec.width, dtype=torch.float32)
        return {"cache": make.cache(batch, block_size, 1, 2 * spec.width), "bias": bias, "batch": batch}


class PartialAttention(Op[PartialAttentionSpec]):
    """Attends with query [tokens, heads, head_dim] over the positions in indices, int32 [tokens, any width].

    The cache has one head, which is key and value. An index of -1 stands for nothing, and follows all others.
    Returns the result, and the float32 log of each softmax's denominator, [tokens, heads], by which a caller
    joins several parts. A token without positions gets zeros and -inf.
    """

    name = "partial_attention"
    caches = ("cache",)
    state_kind = state.PagedCache()

    def __call__(self, query: Tensor, cache: Tensor, indices: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        output, logs = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        for tokens, (entries,) in read_chosen([cache], indices, batch, self.limits.cache_layout):
            is_filler = indices[tokens] < 0
            keys = entries[:, :, 0].float().masked_fill(is_filler[..., None], 0)
            scores = (query[tokens].float() @ keys.mT * self.spec.scale).masked_fill(
                is_filler[:, None], -torch.inf
            )
            largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
            shares = (scores - largest).exp()
            total = shares.sum(-1, keepdim=True)
            output[tokens], logs[tokens] = shares @ keys / total.clamp(min=1), (largest + total.log())[..., 0]
        return output, logs

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for variant, (dim, width) in enumerate([(512, 32), (40, 5)]):
            spec = PartialAttentionSpec(dtype=make.dtype, heads=3, head_dim=dim, scale=0.07)
            for batch, block_size, label in make.batches(variant):
                yield spec, cls._arguments(make, spec, batch, block_size, width), label

    @classmethod
    def trial(cls, make: Inputs, spec: PartialAttentionSpec) -> Cases:
        for batch, block_size, label in make.trial_batches():
            arguments = cls._arguments(make, spec, batch, block_size, 128)
            level(spec, arguments["query"])
            yield spec, arguments, label

    @staticmethod
    def _arguments(
        make: Inputs, spec: PartialAttentionSpec, batch: Batch, block_size: int, width: int
    ) -> dict[str, Any]:
        indices = example_indices(make, batch, width)
        indices[1:2] = -1
        query = make.fused(len(batch.slots), (spec.heads, 1), spec.head_dim)[0]
        return {
            "query": query,
            "cache": make.cache(batch, block_size, 1, spec.head_dim),
            "indices": indices,
            "batch": batch,
        }
