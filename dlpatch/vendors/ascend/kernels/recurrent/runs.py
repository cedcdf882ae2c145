"""Cuts a step into runs of rows that take their states together, and leave them together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

__all__ = ["Run", "runs_of"]

#: A row's state can take megabytes, and a run holds a few copies of it.
_MOST_ROWS = 64


class Run:
    """Neighbouring rows that all have one token, or that all have several. Its indices count from its start.

    Rows of one token may form chains. Each of those starts from the state of its chain's first row.
    """

    def __init__(self, batch: Batch, rows: slice, chain: int) -> None:
        assert batch.state_reads is not None and batch.state_writes is not None, "The batch has no slots."
        self.tokens = slice(batch.query_starts[rows.start], batch.query_starts[rows.stop])
        self.lengths = list(batch.query_lens[rows])
        self.is_decode = self.lengths[0] == 1
        self.chain = min(chain, len(self)) if self.is_decode else 1
        #: For kernels, to derive something once a step.
        self.memo: dict[Any, Any] = {}
        self.device = batch.slots.device
        self._reads, self._writes = batch.state_reads[rows], batch.state_writes[rows]
        self.order = torch.arange(len(self), dtype=torch.int32, device=self.device)
        self.device_lengths = batch.device_query_starts[rows.start : rows.stop + 1].diff()
        self._is_fresh = batch.device_kv_lens[rows] == self.device_lengths
        self._may_be_fresh = batch.static or any(map(int.__eq__, self.lengths, batch.kv_lens[rows]))
        #: The first row of each row's chain.
        self.firsts = self.order
        if self.chain > 1:
            self._link()

    def __len__(self) -> int:
        return len(self.lengths)

    def _link(self) -> None:
        follows = (self._reads[1:] == self._writes[:-1]) & ~self._is_fresh[1:]
        before = torch.cat((self.order[:1], self.order[1:] - follows.int()))
        for _ in range(self.chain - 1):
            self.firsts = before.index_select(0, self.firsts)
        self._reads, self._is_fresh = (x.index_select(0, self.firsts) for x in (self._reads, self._is_fresh))

    def histories(self) -> tuple[Tensor, Tensor]:
        """Returns the row of each token, and how many tokens of this run its state has met before it."""
        if self.is_decode:
            return self.order, self.order - self.firsts
        owners = [row for row, length in enumerate(self.lengths) for _ in range(length)]
        depths = [depth for length in self.lengths for depth in range(length)]
        return upload(owners, self.device, torch.int32), upload(depths, self.device, torch.int32)

    def load(self, state: Tensor) -> Tensor:
        """Returns a copy of the state from which each row starts."""
        copy = state.index_select(0, self._reads)
        if self._may_be_fresh:
            # A slot may hold NaN from its last owner, which a product with zero would keep.
            copy.flatten(1).masked_fill_(self._is_fresh[:, None], 0)
        return copy

    def store(self, state: Tensor, new: Tensor) -> None:
        # torch's own index_put would run on the AI CPU of a 310P.
        torch_npu.npu_scatter_nd_update_(
            state.flatten(1), self._writes[:, None], new.to(state.dtype).flatten(1)
        )


def _cuts(batch: Batch) -> Iterator[slice]:
    first = 0
    for row in range(1, len(batch)):
        new = batch.query_lens[row]
        # The slots are on the device, so the host only knows which rows could continue the one before them.
        may_follow = new > 1 and batch.kv_lens[row] - new == batch.kv_lens[row - 1]
        if may_follow or (new == 1) != (batch.query_lens[first] == 1) or row - first == _MOST_ROWS:
            yield slice(first, row)
            first = row
    if batch:
        yield slice(first, len(batch))


def runs_of(batch: Batch, chain: int) -> list[Run]:
    """Returns the runs in the order in which they must take effect."""
    if (name := (Run, chain)) not in batch.memo:
        batch.memo[name] = [Run(batch, rows, chain) for rows in _cuts(batch)]
    runs: list[Run] = batch.memo[name]
    return runs
