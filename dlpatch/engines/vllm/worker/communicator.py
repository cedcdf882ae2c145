"""Collectives between ranks, on the vendor's backend of torch.distributed."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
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

    def dispatch_router_logits(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        is_sequence_parallel: bool = False,
        extra_tensors: list[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Gathers the tokens of all data-parallel ranks, because each rank's experts serve them all."""
        _keep_gloo_out_of_graphs()
        counts = _rows_by_rank()
        return self._gather(hidden_states, counts), self._gather(router_logits, counts)

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        """Sums the ranks' results, and returns this rank's tokens."""
        num_tokens = _tokens_by_rank()[self.rank_in_group]
        rows: Tensor = self.all_reduce(hidden_states).split(_rows_by_rank())[self.rank_in_group]
        return rows[:num_tokens]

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
    return list(get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist())


def _rows_by_rank() -> list[int]:
    """Returns how many rows each rank sends to the experts, padded if the vendor needs equal counts."""
    counts = _tokens_by_rank()
    return [max(counts)] * len(counts) if active.context().limits.equal_tokens_across_ranks else counts


def _keep_gloo_out_of_graphs() -> None:
    if active.context().vendor.collective_backend == "gloo":
        refuse_capture("collectives over gloo cannot be recorded")
