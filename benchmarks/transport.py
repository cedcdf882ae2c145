"""The TCP transport of disaggregation beside a plain socket copy of as many bytes, on loopback."""

import multiprocessing
import random
import socket
import time
from multiprocessing.connection import Connection
from statistics import median

import torch

from dlpatch.engines.lmdeploy.disaggregation.transport import Blocks, CacheServer, pull

# 2,048 tokens of a model like Llama 3 8B, in scattered blocks of 64.
LAYERS, BLOCK, CACHE_BLOCKS, MOVED_BLOCKS = 32, (64, 8, 128), 64, 32
BYTES = 2 * LAYERS * MOVED_BLOCKS * 2 * BLOCK[0] * BLOCK[1] * BLOCK[2]
ROUNDS = 15


class HoldsEverything:
    def holds(self, *request: object) -> bool:
        return True

    def release(self, session: int) -> None:
        pass


def new_cache() -> Blocks:
    return Blocks(torch.ones(CACHE_BLOCKS, *BLOCK, dtype=torch.bfloat16) for _ in range(2 * LAYERS))


def serve(parent: Connection) -> None:
    server, payload = CacheServer("127.0.0.1", 0, new_cache(), HoldsEverything()), b"\1" * BYTES
    with socket.create_server(("127.0.0.1", 0)) as plain:
        parent.send((server.invite("benchmark"), plain.getsockname()))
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
    cache, buffer = new_cache(), memoryview(bytearray(b"\1") * BYTES)
    rates = []
    for _ in range(ROUNDS):
        sources, targets = (random.sample(range(CACHE_BLOCKS), MOVED_BLOCKS) for _ in range(2))
        start = time.perf_counter()
        pull(peer, 0, bytes(32), sources, cache.in_place(targets))
        middle = time.perf_counter()
        plain_copy(address, buffer)
        rates.append((BYTES / (middle - start), BYTES / (time.perf_counter() - middle)))
    transport, plain = (median(column) / 1e9 for column in zip(*rates, strict=True))
    ratios = sorted(a / b for a, b in rates)
    print(f"{BYTES >> 20} MiB: transport {transport:.1f} GB/s, plain socket {plain:.1f} GB/s")
    print(f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f} in {ROUNDS} rounds)")


if __name__ == "__main__":
    main()
