"""Everything that an adapter may know of a vendor. Its limits and capabilities do not load torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor

if TYPE_CHECKING:
    from torch import Tensor

    from dlpatch.kernels.decode_graphs import DecodeGraphs
    from dlpatch.kernels.dispatch import Dispatcher
    from dlpatch.kernels.op import Op, Spec
    from dlpatch.vendors.device import Device

__all__ = ["Context"]

OpT = TypeVar("OpT", bound="Op[Any]")


class Context:
    """A vendor with its limits, its capabilities, its device and its kernels.

    An adapter's logic takes one as an argument, so a test can choose other limits and needs no engine.
    """

    def __init__(self, vendor: Vendor, limits: Limits | None = None) -> None:
        self.vendor = vendor
        self.limits = vendor.limits() if limits is None else limits
        self.capabilities = vendor.capabilities()
        self._graphs: WeakSet[DecodeGraphs] = WeakSet()
        if limits is not None:
            self.capabilities = replace(self.capabilities, graphs=limits.captures_graphs)

    @cached_property
    def device(self) -> Device:
        """The vendor's device. Raises `VendorError` if it cannot work on this machine."""
        self.vendor.check()
        from dlpatch.kernels import transfer

        if not self.capabilities.pinned_memory:
            transfer.without_pinning(self.vendor.device_type)
        return self.vendor.device()

    @cached_property
    def dispatcher(self) -> Dispatcher:
        """What chooses the kernels. Layers ask `build`."""
        return self._new_dispatcher()

    def _new_dispatcher(self) -> Dispatcher:
        from dlpatch.kernels.dispatch import Switches
        from dlpatch.vendors.dispatching import new_dispatcher

        # The vendor's kernels can be imported only after its device is set up.
        _ = self.device
        return new_dispatcher(self.vendor, self.limits, Switches.from_environment())

    def build(self, contract: type[OpT], spec: Spec) -> OpT:
        """Returns a kernel for `spec`, or else the reference. Keep the result for later calls."""
        return self.dispatcher.build(contract, spec)

    def graph_sizes(self, max_batch: int) -> list[int]:
        """Lists the batch sizes of the graphs that the start captures, for which memory must be set aside."""
        from dlpatch.kernels.decode_graphs import bucket_sizes

        if not (self.capabilities.graphs and self.limits.captures_at_start):
            return []
        return bucket_sizes(min(max_batch, self.limits.max_graph_batch))

    def decode_graphs(
        self,
        forward: Callable[..., Tensor],
        *,
        max_batch: int,
        max_blocks: int,
        block_size: int,
        spare_block: int,
        shards: int = 1,
    ) -> DecodeGraphs:
        """Puts `forward` behind graphs. On a device without them, the result only calls `forward`.

        With `shards`, that many ranks share out the tokens of a block.
        """
        from dlpatch.kernels.decode_graphs import DecodeGraphs

        if self.limits.max_graph_context:
            max_blocks = min(max_blocks, self.limits.max_graph_context * shards // block_size)
        graphs = DecodeGraphs(
            forward,
            self.device.new_graph,
            max_batch=min(max_batch, self.limits.max_graph_batch) if self.capabilities.graphs else 0,
            max_blocks=max_blocks,
            block_size=block_size,
            spare_block=spare_block,
        )
        self._graphs.add(graphs)
        return graphs

    def clear_graphs(self) -> None:
        """Forgets the graphs of every model, because a weight or a cache is about to move."""
        for graphs in self._graphs:
            graphs.clear()
