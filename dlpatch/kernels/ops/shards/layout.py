"""Which tokens of a sequence a rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.op import Spec

__all__ = ["ShardSpec"]


@dataclass(frozen=True, kw_only=True)
class ShardSpec(Spec):
    """The ranks take `interleave` tokens each in turn. Each keeps its own end to end, in the same blocks."""

    ranks: int
    rank: int
    interleave: int = 1

    def on_any_rank(self) -> Spec:
        return replace(self, rank=0)

    def held(self, kv_lens: Sequence[int]) -> list[int]:
        """Returns how many tokens this rank holds of sequences of these lengths."""
        run, turn = self.interleave, self.ranks * self.interleave
        return [n // turn * run + min(max(n % turn - self.rank * run, 0), run) for n in kv_lens]

    def device_held(self, kv_lens: Tensor) -> Tensor:
        run, turn = self.interleave, self.ranks * self.interleave
        return kv_lens // turn * run + (kv_lens % turn - self.rank * run).clamp(0, run)

    def own_part(self, batch: Batch) -> Batch:
        """Returns a decode batch with the lengths that this rank holds, which may be 0."""
        if (name := ("shard", self.ranks, self.rank, self.interleave)) not in batch.memo:
            batch.memo[name] = batch.derived(
                kv_lens=self.held(batch.kv_lens), device_kv_lens=self.device_held(batch.device_kv_lens)
            )
        own: Batch = batch.memo[name]
        return own

    def own_positions(self, positions: Tensor) -> Tensor:
        """Returns the place of each position among this rank's tokens. It is -1 for another's, and for -1."""
        is_other = (positions // self.interleave % self.ranks != self.rank) | (positions < 0)
        return self.device_held(positions).masked_fill(is_other, -1)
