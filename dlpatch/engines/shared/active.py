"""All that an adapter may know of this process's vendor. `vendor` and `limits` do not load torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from dlpatch.api import current_vendor
from dlpatch.errors import VendorError
from dlpatch.kernels import fallbacks
from dlpatch.kernels.limits import Limits
from dlpatch.vendors import journal
from dlpatch.vendors.interface import Vendor

if TYPE_CHECKING:
    from torch import Tensor

    from dlpatch.kernels.decode_graphs import DecodeGraphs
    from dlpatch.kernels.dispatch import Dispatcher
    from dlpatch.kernels.op import Op, Spec
    from dlpatch.vendors.device import Device

OpT = TypeVar("OpT", bound="Op[Any]")


def vendor() -> Vendor:
    chosen = current_vendor()
    if chosen is None:
        raise VendorError("the device is left to the engine; set DLPATCH_VENDOR to use dlpatch's kernels")
    return chosen


def limits() -> Limits:
    return _limits(vendor())


def device() -> Device:
    return _device(vendor())


def build(contract: type[OpT], spec: Spec) -> OpT:
    """The vendor's kernel for `spec`, else the reference. Keep the result: do not build on every call."""
    return _dispatcher(vendor()).build(contract, spec)


def decode_graphs(
    forward: Callable[..., Tensor], *, max_batch: int, max_blocks: int, block_size: int, spare_block: int
) -> DecodeGraphs:
    """`forward` behind graphs. On a device without them, the result only calls `forward`."""
    from dlpatch.kernels.decode_graphs import DecodeGraphs

    return DecodeGraphs(
        forward,
        device().new_graph,
        max_batch=min(max_batch, limits().max_graph_batch) if limits().captures_graphs else 0,
        max_blocks=max_blocks,
        block_size=block_size,
        spare_block=spare_block,
    )


@cache
def _limits(chosen: Vendor) -> Limits:
    return chosen.limits()


@cache
def _device(chosen: Vendor) -> Device:
    chosen.check()
    return chosen.device()


@cache
def _dispatcher(chosen: Vendor) -> Dispatcher:
    from dlpatch.kernels.dispatch import Dispatcher, Switches

    _device(chosen)
    dispatcher = Dispatcher(chosen.name, chosen.kernels(), _limits(chosen), Switches.from_environment())
    journal.write(chosen.name)
    fallbacks.listeners.append(lambda: journal.write(chosen.name))
    return dispatcher
