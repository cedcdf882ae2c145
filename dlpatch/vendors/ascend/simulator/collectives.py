"""HCCL's functions, carried over gloo. torch_npu's real process group calls them."""

from __future__ import annotations

import ctypes
import itertools
import os
import tempfile
import uuid
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.host_memory import at_address
from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.peers import Communicator, connect

__all__ = ["Collectives"]

_DTYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    7: torch.uint8,
    10: torch.float64,
    11: torch.bfloat16,
}
_REDUCTIONS: dict[int, Callable[..., Tensor]] = {0: torch.sum, 1: torch.prod, 2: torch.amax, 3: torch.amin}
#: HCCL's default for HCCL_EXEC_TIMEOUT.
_TIMEOUT = timedelta(seconds=1836)


class _Transfer(ctypes.Structure):
    """HCCL's `HcclSendRecvItem`."""

    _fields_ = (
        ("receives", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("count", ctypes.c_uint64),
        ("dtype", ctypes.c_int),
        ("peer", ctypes.c_uint32),
    )


def _buffer(address: int, count: int, dtype: int) -> Tensor:
    if dtype not in _DTYPES:
        raise SimulatorError(f"a collective of HCCL's data type {dtype}")
    return at_address(address, _DTYPES[dtype], (count,), (1,))


def _as_bytes(address: int, count: int, dtype: int) -> Tensor:
    return _buffer(address, count, dtype).view(torch.uint8)


def _name(comm: int) -> str:
    return f"simulated_{comm}"


def _write_text(address: int, text: str) -> None:
    encoded = os.fsencode(text) + b"\0"
    ctypes.memmove(address, encoded, len(encoded))


class Collectives:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._handles = itertools.count(1)

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {
            "HcclGetRootInfo": self._get_root_info,
            "HcclCommInitRootInfo": self._init,
            "HcclCommDestroy": self._destroy,
            "HcclGetCommName": self._get_name,
            "HcclAllReduce": self._all_reduce,
            "HcclReduce": self._reduce,
            "HcclReduceScatter": self._reduce_scatter,
            "HcclAllGather": self._all_gather,
            "HcclAlltoAll": self._all_to_all,
            "HcclBroadcast": self._broadcast,
            "HcclSend": self._send,
            "HcclRecv": self._receive,
            "HcclBatchSendRecv": self._send_and_receive,
            "pad_row": self._pad_row,
        }

    def _get_root_info(self, root_info: int) -> None:
        # The ranks meet in a file, which the last of them removes.
        _write_text(root_info, os.path.join(tempfile.gettempdir(), f"dlpatch-hccl-{uuid.uuid4().hex[:12]}"))

    def _init(self, ranks: int, root_info: int, rank: int, result: int) -> None:
        path = os.fsdecode(ctypes.string_at(root_info))
        store = torch._C._distributed_c10d.FileStore(path, ranks)
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = _TIMEOUT
        interface = os.environ.get("HCCL_SOCKET_IFNAME") or os.environ.get("GLOO_SOCKET_IFNAME") or "lo"
        options._devices = [gloo.create_device(interface=interface)]
        handle = next(self._handles)
        peers = connect(path, rank, ranks)
        # gloo returns once every rank has come here.
        self._machine.communicators[_name(handle)] = Communicator(gloo(store, rank, ranks, options), peers)
        for peer in peers.values():
            peer.meet()
        ctypes.c_ssize_t.from_address(result).value = handle

    def _destroy(self, comm: int) -> None:
        self._machine.streams.finish()
        self._machine.communicators.pop(_name(comm), None)

    def _get_name(self, comm: int, name: int) -> None:
        _write_text(name, _name(comm))

    def _group(self, comm: int) -> Any:
        return self._machine.communicators[_name(comm)].group

    def _launch(
        self, name: str, comm: int, stream: int, work: Callable[[], object], peer: int | None = None
    ) -> None:
        """Launches work that this rank does with `peer`, or else with all the others."""

        def task() -> None:
            self._machine.counts.add_op(name)
            work()

        self._machine.tasks.launch(stream, self._machine.communicators[_name(comm)].shared(task, peer=peer))

    def _gathered(self, comm: int, values: Tensor) -> Tensor:
        return self._machine.communicators[_name(comm)].gathered(values)

    def _reduced(self, comm: int, values: Tensor, op: int) -> Tensor:
        return _REDUCTIONS[op](self._gathered(comm, values), 0)

    def _all_reduce(
        self, comm: int, stream: int, source: int, target: int, count: int, dtype: int, op: int
    ) -> None:
        values, result = _buffer(source, count, dtype), _buffer(target, count, dtype)
        if self._machine.chip == "310P" and values.dtype is torch.int64:
            raise SimulatorError("an all-reduce of int64, which 310P does not have")
        self._launch("HcclAllReduce", comm, stream, lambda: result.copy_(self._reduced(comm, values, op)))

    def _reduce(
        self, comm: int, stream: int, source: int, target: int, count: int, dtype: int, op: int, root: int
    ) -> None:
        values = _buffer(source, count, dtype)
        result = _buffer(target if self._group(comm).rank() == root else 0, count, dtype)
        self._launch("HcclReduce", comm, stream, lambda: result.copy_(self._reduced(comm, values, op)))

    def _reduce_scatter(
        self, comm: int, stream: int, source: int, target: int, count: int, dtype: int, op: int
    ) -> None:
        group = self._group(comm)
        values, result = _buffer(source, count * group.size(), dtype), _buffer(target, count, dtype)
        own = slice(group.rank() * count, (group.rank() + 1) * count)
        self._launch(
            "HcclReduceScatter", comm, stream, lambda: result.copy_(self._reduced(comm, values, op)[own])
        )

    def _all_gather(self, comm: int, stream: int, source: int, target: int, count: int, dtype: int) -> None:
        values = _buffer(source, count, dtype)
        result = _buffer(target, count * self._group(comm).size(), dtype)
        self._launch(
            "HcclAllGather", comm, stream, lambda: result.copy_(self._gathered(comm, values).flatten())
        )

    def _all_to_all(
        self, comm: int, stream: int, source: int, count: int, dtype: int, target: int, *received: int
    ) -> None:
        if received != (count, dtype):
            raise SimulatorError("an all-to-all that receives another count or data type than it sends")
        ranks, rank = self._group(comm).size(), self._group(comm).rank()
        values, result = (
            _buffer(address, ranks * count, dtype).view(ranks, -1) for address in (source, target)
        )
        self._launch(
            "HcclAlltoAll", comm, stream, lambda: result.copy_(self._gathered(comm, values)[:, rank])
        )

    def _broadcast(self, comm: int, stream: int, address: int, count: int, dtype: int, root: int) -> None:
        if self._machine.chip == "310P":
            raise SimulatorError("a broadcast, which 310P does not have")
        values = _as_bytes(address, count, dtype)
        self._launch("HcclBroadcast", comm, stream, lambda: self._group(comm).broadcast(values, root).wait())

    def _send(self, comm: int, stream: int, source: int, count: int, dtype: int, peer: int) -> None:
        values = _as_bytes(source, count, dtype)
        self._launch("HcclSend", comm, stream, lambda: self._group(comm).send([values], peer, 0).wait(), peer)

    def _receive(self, comm: int, stream: int, target: int, count: int, dtype: int, peer: int) -> None:
        values = _as_bytes(target, count, dtype)
        self._launch("HcclRecv", comm, stream, lambda: self._group(comm).recv([values], peer, 0).wait(), peer)

    def _send_and_receive(self, comm: int, stream: int, address: int, count: int) -> None:
        items = (_Transfer * count).from_address(address)
        moves = [(it.peer, it.receives, _as_bytes(it.buffer, it.count, it.dtype)) for it in items]

        def with_one(peer: int) -> None:
            calls = self._group(comm).send, self._group(comm).recv
            for work in [calls[receives]([x], peer, 0) for other, receives, x in moves if other == peer]:
                work.wait()

        # All ranks take their peers in one order, so that none waits in a circle.
        for peer in sorted({peer for peer, _, _ in moves}):
            self._launch("HcclBatchSendRecv", comm, stream, partial(with_one, peer), peer)

    def _pad_row(self, source: int, size: int, target: int, padded_size: int) -> None:
        values = at_address(source, torch.uint8, (size,), (1,))
        padded = at_address(target, torch.uint8, (padded_size,), (1,))
        self._machine.launch(None, lambda: padded.zero_()[:size].copy_(values))
