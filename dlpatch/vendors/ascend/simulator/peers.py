"""Lets a rank that runs a collective make the other ranks run theirs, which no host may be waiting for."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.streams import Queue, Task, Tracked

__all__ = ["Communicator", "Peer", "SharedTask", "connect"]


class Peer:
    """Another rank of a communicator. Both ranks ring once for each task that they share."""

    def __init__(self, own_address: str, its_address: str) -> None:
        self._its_address = its_address
        self._bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._bell.bind(own_address)
        #: The places of the shared tasks for which it has not rung yet.
        self.places: SimpleQueue[tuple[Queue, int]] = SimpleQueue()
        threading.Thread(target=self._answer, name="simulated-hccl", daemon=True).start()

    def meet(self) -> None:
        """Call it once both ranks have made their `Peer`."""
        self._bell.connect(self._its_address)
        os.unlink(self._its_address)

    def ring(self) -> None:
        # If the rank is gone and still needed, the collective itself says so.
        with suppress(OSError):
            self._bell.send(b"!")

    def _answer(self) -> None:
        while self._bell.recv(1):
            queue, position = self.places.get()
            queue.run_to(position)


def connect(communicator: str, rank: int, ranks: int) -> dict[int, Peer]:
    """Returns the other ranks. `communicator` is a path, since each may have its own network namespace."""
    others = [other for other in range(ranks) if other != rank]
    return {
        other: Peer(f"{communicator}-{rank}-{other}", f"{communicator}-{other}-{rank}") for other in others
    }


@dataclass
class SharedTask(Tracked):
    """A task that cannot end until each of `peers` runs its own."""

    work: Task
    peers: Sequence[Peer]

    def entered(self, queue: Queue, position: int) -> None:
        for peer in self.peers:
            peer.places.put((queue, position))

    def __call__(self) -> None:
        for peer in self.peers:
            peer.ring()
        self.work()


@dataclass
class Communicator:
    """One of HCCL's communicators: a group of gloo, and its other ranks."""

    group: Any
    peers: dict[int, Peer]
    #: Whether fused ops use it, or else collectives. None before its first use.
    serves_ops: bool | None = None

    def shared(self, work: Task, *, is_op: bool = False, peer: int | None = None) -> SharedTask:
        """Returns the task that this rank does with `peer`, or else with all the others."""
        if self.serves_ops not in (None, is_op):
            raise SimulatorError("a communicator that serves both collectives and the all-to-all ops")
        self.serves_ops = is_op
        return SharedTask(work, [each for rank, each in self.peers.items() if peer in (None, rank)])

    def gathered(self, values: Tensor) -> Tensor:
        """Returns every rank's values, on a new first axis. gloo moves bytes, since it lacks some dtypes."""
        rows = values.new_empty(self.group.size(), values.numel())
        own = values.contiguous().view(-1).view(torch.uint8)
        self.group.allgather([list(rows.view(torch.uint8))], [own]).wait()
        return rows.view(len(rows), *values.shape)
