"""A vendor's device with its ops, and the clock."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.card.shapes import Plan
from dlpatch.engines.shared.context import Context
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import capture_refusals
from dlpatch.kernels.inputs import Inputs
from dlpatch.vendors.interface import Vendor


class Card:
    def __init__(self, vendor: Vendor, plan: Plan) -> None:
        self.context, self.plan = Context(vendor), plan
        self.context.device.bind(0)
        self.device, limits = self.context.device.torch_device, self.context.limits
        self.dtype, self.block_size = getattr(torch, limits.dtypes[0]), limits.block_size(16)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(std=scale)

    def weight(self, *shape: int) -> Tensor:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def step(self, lengths: Sequence[tuple[int, int]]) -> tuple[Batch, int]:
        """Returns sequences of (cached, new) tokens on scattered blocks, and the blocks of their cache."""
        batch = Inputs(self.dtype, self.context.limits).batch(lengths, self.block_size)
        return batch.to(self.device), int(batch.block_table.max()) + 1

    def copies(self, size: int) -> range:
        """Counts out as many tensors of `size` bytes as make up the working set."""
        return range(-(-self.plan.working_set // size))

    def seconds(self, run: Callable[[], object]) -> float:
        """Returns the best time of `run`, with a wait for the device at each end."""
        times = []
        for _ in range(self.plan.repeats + 1):
            self.context.device.synchronize()
            start = time.perf_counter()
            run()
            self.context.device.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def seconds_each(self, calls: Sequence[Callable[[], Tensor]], batch: Batch | None = None) -> float:
        """Returns the mean time of the calls. They run as one graph if they can, so the host adds nothing."""

        def run() -> Tensor:
            for call in calls:
                result = call()
            return result

        with capture_refusals() as refusals:
            run()
        if refusals or not self.context.capabilities.graphs:
            return self.seconds(run) / len(calls)
        graph, batch = self.context.device.new_graph(), batch or self.step([(0, 1)])[0]
        graph.capture(run, batch)
        return self.seconds(lambda: graph.replay(batch)) / len(calls)

    def bandwidth(self) -> float:
        """Returns the bytes a second of torch's own copy or sum, whichever is faster."""
        source = self.normal(self.plan.working_set // self.dtype.itemsize)
        target = torch.empty_like(source)
        copying = 2 * source.nbytes / self.seconds_each([lambda: target.copy_(source)] * 4)
        return max(copying, source.nbytes / self.seconds_each([source.sum] * 4))
