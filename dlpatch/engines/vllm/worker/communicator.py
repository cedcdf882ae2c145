"""Collectives between ranks, on the vendor's backend of torch.distributed."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.runner import overlap
from dlpatch.kernels.graph import refuse_capture

__all__ = ["Communicator"]


class Communicator(DeviceCommunicatorBase):
    """The communicator that the platform names. vLLM creates one for each process group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_ep_communicator:
            # vLLM's runner only asks it this.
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
        """Sends nothing. Each rank routes its own tokens, and `layers.moe` then dispatches them."""
        return hidden_states, router_logits

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        """Sends nothing, because `layers.moe` has combined the results."""
        return hidden_states


def _keep_gloo_out_of_graphs() -> None:
    if active.context().vendor.collective_backend == "gloo":
        refuse_capture("collectives over gloo cannot be recorded")
