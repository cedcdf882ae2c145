"""The ranks among which an op exchanges tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from dlpatch.kernels.graph import refuse_capture

__all__ = ["Echoes", "Peers"]


@dataclass(frozen=True)
class Peers:
    """One rank's view of a step in which each rank of a process group has other tokens."""

    #: This rank's place in the group.
    rank: int
    #: How many tokens each rank has. All ranks know the same numbers.
    counts: Sequence[int]
    #: The process group, on the vendor's backend.
    group: Any = None
    #: What `Dispatch.connect` has made for the vendor's kernels.
    link: Any = None

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Returns the rows of all ranks, of which each has its count."""
        self._keep_gloo_out_of_graphs()
        gathered = rows.new_empty(sum(counts), *rows.shape[1:])
        if len(set(counts)) == 1:
            distributed.all_gather_into_tensor(gathered, rows.contiguous(), group=self.group)
            return gathered
        shares = torch.split(gathered, list(counts))
        shares[self.rank].copy_(rows)
        for rank, share in zip(distributed.get_process_group_ranks(self.group), shares, strict=True):
            if len(share):
                distributed.broadcast(share, rank, group=self.group)
        return gathered

    def scatter_sums(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Adds up the ranks' rows, which it may overwrite, and returns this rank's share."""
        self._keep_gloo_out_of_graphs()
        rows = rows.contiguous()
        if len(set(counts)) == 1 and not self._is_gloo():
            share = rows.new_empty(counts[0], *rows.shape[1:])
            distributed.reduce_scatter_tensor(share, rows, group=self.group)
            return share
        distributed.all_reduce(rows, group=self.group)
        return torch.split(rows, list(counts))[self.rank]

    def _is_gloo(self) -> bool:
        return bool(distributed.get_backend(self.group) == "gloo")

    def _keep_gloo_out_of_graphs(self) -> None:
        if self._is_gloo():
            refuse_capture("collectives over gloo cannot be recorded")


class Echoes(Peers):
    """Stands for the other ranks in a check of one process. Their rows follow from this rank's."""

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Each other rank sends as many of these rows as it has, and then zeros."""
        padded = torch.cat((rows, rows.new_zeros(max(counts), *rows.shape[1:])))
        return torch.cat([padded[:count] for count in counts])

    def scatter_sums(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Each other rank has come to the same rows."""
        return torch.split(rows, list(counts))[self.rank] * len(counts)
