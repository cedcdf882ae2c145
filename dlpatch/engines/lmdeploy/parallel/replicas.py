"""How many tokens each replica brings to the layers that they share, also inside a graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any

from lmdeploy.pytorch.model_inputs import get_step_ctx_manager
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.shared.resources.ranks import gather
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.decode_graphs import DecodeGraphs, bucket_size

if TYPE_CHECKING:
    from lmdeploy.pytorch.config import DistConfig
    from lmdeploy.pytorch.model_inputs import DPMeta

__all__ = ["Replicas"]


@cache
def _least_of_all_ranks(value: int) -> int:
    """Asks only once, because replicas that build their model again do so at different times."""
    return int(min(gather(value)))


class Replicas:
    """The steps of one model under data parallelism.

    A graph's collectives have fixed sizes. So when all replicas decode, each brings as many rows as the graph
    for the largest batch has, even if it runs this step eagerly.
    """

    def __init__(self, context: Context, config: DistConfig, max_batch: int, is_eager: bool) -> None:
        self._context, self._count, self._own_ranks = context, config.dp, config.attn_tp
        has_graphs = context.capabilities.graphs and not is_eager
        # Free memory may have lowered the batch of one replica.
        self._max_batch = _least_of_all_ranks(min(max_batch, context.limits.max_graph_batch) * has_graphs)
        # No graph holds a collective over gloo.
        self._pads = context.vendor.collective_backend != "gloo"
        self._in_graph: int | None = None
        self._of_half: Sequence[int] | None = None

    def rows(self) -> list[int]:
        """Returns each replica's rows in this step, with padding. They divide among the replica's ranks."""
        size = self._in_graph or self.graph_size()
        counts = [size] * self._count if size else self._tokens()
        if self._context.limits.equal_tokens_across_ranks:
            counts = [max(counts)] * self._count
        return [count + -count % self._own_ranks for count in counts]

    def with_tokens(self, by_rank: Sequence[int]) -> AbstractContextManager[None]:
        """Makes the block work on a part of the step."""
        return overridden(self, "_of_half", by_rank)

    def all_decode(self) -> bool:
        return bool(_step().dp_is_decoding)

    def context_for_graphs(self) -> Context:
        """Returns a context whose decode graphs have the same size on all replicas."""
        context = copy.copy(self._context)
        vars(context)["decode_graphs"] = self._decode_graphs
        return context

    def _decode_graphs(self, forward: Callable[..., Tensor], *, max_batch: int, **sizes: Any) -> DecodeGraphs:
        """The limit on which the ranks have agreed takes the place of `max_batch`."""

        def forward_in_step(batch: Batch, *inputs: Tensor) -> Tensor:
            with overridden(self, "_in_graph", len(batch) if batch.static else None):
                return forward(batch, *inputs)

        graphs = self._context.decode_graphs(forward_in_step, max_batch=self._max_batch, **sizes)
        own_size = graphs.size_for
        vars(graphs)["size_for"] = lambda batch: own_size(batch) and self.graph_size()
        return graphs

    def graph_size(self) -> int | None:
        """Returns the size of the graph that would serve this step on all replicas."""
        most = max(self._tokens())
        if self._of_half or not (self._pads and self.all_decode() and most <= self._max_batch):
            return None
        return min(bucket_size(most), self._max_batch)

    def _tokens(self) -> list[int]:
        # The patch `keep_token_counts` notes a count for each rank.
        return list((self._of_half or vars(_step())["dlpatch_tokens"])[:: self._own_ranks])


def _step() -> DPMeta:
    return get_step_ctx_manager().current_context().dp_meta
