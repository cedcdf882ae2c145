"""Collectives between ranks, on the vendor's backend of torch.distributed."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.parallel_state import get_dp_group
from vllm.forward_context import get_forward_context

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.runner import overlap
from dlpatch.kernels.graph import refuse_capture

__all__ = ["Communicator"]


class Communicator(DeviceCommunicatorBase):
    """The communicator that the platform names. vLLM creates one for each process group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_ep_communicator:
            # The methods below do its work. vLLM's runner only asks it this.
            self.all2all_manager = SimpleNamespace(support_fault_tolerance=False)

    def all_reduce(self, input_: Tensor) -> Tensor:
        _keep_gloo_out_of_graphs()
        total = input_.contiguous()
        if overlap.is_overlapping():
            work = dist.all_reduce(total, group=self.device_group, async_op=True)
            overlap.let_other_half_run()
            work.wait()
        else:
            dist.all_reduce(total, group=self.device_group)
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        _keep_gloo_out_of_graphs()
        return super().all_gather(input_.contiguous(), dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        _keep_gloo_out_of_graphs()
        return super().reduce_scatter(input_, dim)

    def dispatch_router_logits(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        is_sequence_parallel: bool = False,
        extra_tensors: list[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Gathers the tokens of all data-parallel ranks, because each rank's experts serve them all."""
        gather = partial(self.gather_tokens, is_sequence_parallel=is_sequence_parallel)
        return gather(hidden_states), gather(router_logits)

    def gather_tokens(self, rows: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        """Returns a row for each token that the experts get, from this rank's own."""
        _keep_gloo_out_of_graphs()
        return self._peers(is_sequence_parallel)._gather(rows, _rows_by_rank())

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        """Sums the ranks' results, and returns this rank's tokens."""
        peers = self._peers(is_sequence_parallel)
        rows: Tensor = peers.all_reduce(hidden_states).split(_rows_by_rank())[peers.rank_in_group]
        return rows[: _tokens_by_rank()[peers.rank_in_group]]

    def _peers(self, is_sequence_parallel: bool) -> Communicator:
        """Returns the group in which each rank has other tokens.

        A sequence-parallel layer deals a replica's tokens to its tensor-parallel ranks. In any other, those
        ranks have the same tokens, and vLLM adds up their results afterwards.
        """
        return self if is_sequence_parallel else cast(Communicator, get_dp_group().device_communicator)

    def _gather(self, rows: Tensor, counts: list[int]) -> Tensor:
        gathered = rows.new_empty(sum(counts), *rows.shape[1:])
        if len(set(counts)) == 1:
            padded = functional.pad(rows, (0, 0, 0, counts[0] - len(rows)))
            dist.all_gather_into_tensor(gathered, padded, group=self.device_group)
        else:
            shares = torch.split(gathered, counts)
            shares[self.rank_in_group].copy_(rows)
            for rank, share in zip(self.ranks, shares, strict=True):
                dist.broadcast(share, rank, group=self.device_group)
        return gathered


def _tokens_by_rank() -> list[int]:
    return list(get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank())


def _rows_by_rank() -> list[int]:
    """Returns how many rows each rank sends to the experts, padded if the vendor needs equal counts."""
    counts = _tokens_by_rank()
    return [max(counts)] * len(counts) if active.context().limits.equal_tokens_across_ranks else counts


def _keep_gloo_out_of_graphs() -> None:
    if active.context().vendor.collective_backend == "gloo":
        refuse_capture("collectives over gloo cannot be recorded")
