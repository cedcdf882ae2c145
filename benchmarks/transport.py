"""The TCP transport of disaggregation beside a plain socket copy of as many bytes, on loopback."""

import multiprocessing
import random
import socket
import time
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.connection import Connection
from statistics import median

import torch

from dlpatch.engines.shared.transfer.blocks import Blocks, Region, Span, paged_region
from dlpatch.engines.shared.transfer.client import fetch
from dlpatch.engines.shared.transfer.link import Tcp
from dlpatch.engines.shared.transfer.messages import Address, Node, Ticket
from dlpatch.engines.shared.transfer.server import CacheServer
from dlpatch.engines.shared.transfer.shares import Rank

# 2,048 tokens of a model like Llama 3 8B, in scattered blocks of 64.
LAYERS, BLOCK, CACHE_BLOCKS, MOVED_BLOCKS = 32, (64, 8, 128), 64, 32
BYTES = 2 * LAYERS * MOVED_BLOCKS * 2 * BLOCK[0] * BLOCK[1] * BLOCK[2]
ROUNDS = 15


class Cache:
    """Gives other blocks for each transfer."""

    def __init__(self) -> None:
        self._regions: dict[str, Region] = {
            str(number): paged_region(torch.ones(CACHE_BLOCKS, *BLOCK, dtype=torch.bfloat16), "token_major")
            for number in range(2 * LAYERS)
        }
        self.node = Node({}, Rank(0, 1), {name: region.form for name, region in self._regions.items()})

    def some_blocks(self) -> Blocks:
        return Blocks(self._regions, [Span(0, random.sample(range(CACHE_BLOCKS), MOVED_BLOCKS))])

    def lend(self, ticket: Ticket) -> AbstractContextManager[Blocks]:
        return nullcontext(self.some_blocks())

    def release(self, ticket: Ticket) -> None:
        pass


def serve(parent: Connection) -> None:
    cache, payload = Cache(), b"\1" * BYTES
    server = CacheServer(Address("127.0.0.1", 0), cache.node, cache, Tcp())
    with socket.create_server(("127.0.0.1", 0)) as plain:
        parent.send((server.address, plain.getsockname()))
        while True:
            with plain.accept()[0] as link:
                link.sendall(payload)


def plain_copy(address: tuple[str, int], buffer: memoryview) -> None:
    with socket.create_connection(address) as link:
        while buffer:
            buffer = buffer[link.recv_into(buffer) :]


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs,), daemon=True).start()
    peer, address = ours.recv()
    cache, buffer = Cache(), memoryview(bytearray(b"\1") * BYTES)
    rates = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        fetch(cache.some_blocks(), cache.node, [[peer]], Ticket(0, "", ""), Tcp())
        middle = time.perf_counter()
        plain_copy(address, buffer)
        rates.append((BYTES / (middle - start), BYTES / (time.perf_counter() - middle)))
    transport, plain = (median(column) / 1e9 for column in zip(*rates, strict=True))
    ratios = sorted(a / b for a, b in rates)
    print(f"{BYTES >> 20} MiB: transport {transport:.1f} GB/s, plain socket {plain:.1f} GB/s")
    print(f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f} in {ROUNDS} rounds)")


if __name__ == "__main__":
    main()
