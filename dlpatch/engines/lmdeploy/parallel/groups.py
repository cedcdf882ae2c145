"""A layer that lies on the ranks of several replicas, and so takes the tokens of them all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lmdeploy.pytorch.nn.linear.default import BaseLinear
from torch import Tensor, distributed
from torch.nn import functional

from dlpatch.engines.lmdeploy.parallel.replicas import Replicas
from dlpatch.engines.shared.layers.exchange import Exchange
from dlpatch.engines.shared.layers.experts import ExpertsCall
from dlpatch.errors import DlpatchError
from dlpatch.kernels.peers import Peers

if TYPE_CHECKING:
    from lmdeploy.pytorch.distributed import DistContext

__all__ = ["Group"]


class Group:
    """The ranks of several replicas that hold one layer. A replica deals its rows out to its own ranks."""

    def __init__(self, replicas: Replicas, ranks: DistContext, group: Any) -> None:
        self._replicas, self._group = replicas, group
        self._own_ranks, self._own_replica = ranks.dist_config.attn_tp, ranks.dp_rank
        self._own = Peers(ranks.attn_tp_group.rank, (), ranks.attn_tp_group.gpu_group)
        self._members = distributed.get_process_group_ranks(group)
        self._peers = Peers(distributed.get_rank(group), (), group)
        self._tokens = 0

    def counts(self) -> list[int]:
        """Returns the rows of each rank of the group."""
        rows = self._replicas.rows()
        return [rows[rank // self._own_ranks] // self._own_ranks for rank in self._members]

    def share(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """Returns this rank's rows. Those beyond the step's are `padding`, or zeros."""
        rows = self._replicas.rows()[self._own_replica]
        if (missing := rows - len(x)) < 0:
            raise DlpatchError(
                f"A layer got {len(x)} rows, and the other replicas expect {rows}. Run this model with dp=1."
            )
        if missing and padding is None:
            x = functional.pad(x, (0, 0, 0, missing))
        elif missing and padding is not None:
            x = torch.cat((x, padding.expand(missing, -1)))
        return x.chunk(self._own_ranks)[self._own.rank]

    def shares(self, x: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # A kernel may refuse a row that names one expert twice.
        distinct = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
        return self.share(x), self.share(weights), self.share(ids, distinct)

    def joined(self, share: Tensor, tokens: int) -> Tensor:
        """Undoes `share`."""
        if self._own_ranks > 1:
            share = self._own.gather(share, [len(share)] * self._own_ranks)
        return share[:tokens]

    def project(self, linear: BaseLinear, x: Tensor) -> Tensor:
        """The first projection of a block takes all replicas' tokens, and the last gives them back."""
        rows = x.flatten(0, -2)
        if linear.dp_gather:
            self._tokens = len(rows)
            rows = self._peers.gather(self.share(rows), self.counts())
        rows = linear._forward_default(rows, False, None)
        if linear.all_reduce:
            rows = self.joined(self._peers.scatter_sums(rows, self.counts()), self._tokens)
        return rows.view(*x.shape[:-2], *rows.shape)

    def exchange(
        self, exchange: Exchange, experts: ExpertsCall, x: Tensor, weights: Tensor, ids: Tensor, *held: Any
    ) -> Tensor:
        return self.joined(exchange(experts, self.counts(), *self.shares(x, weights, ids), *held), len(x))
