"""The TCP transport of disaggregation beside a plain socket copy of as many bytes, on loopback.

It also times the steps of a stand-in for a decoding engine, while another thread fetches as a worker does.
"""

import multiprocessing
import random
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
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
ROUNDS, CALLS_IN_A_STEP = 15, 500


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


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decode_step(weight: torch.Tensor) -> None:
    """Many short calls, as in an engine's step. Each one lets another thread take the interpreter."""
    hidden = weight[:1]
    for _ in range(CALLS_IN_A_STEP):
        hidden = (hidden @ weight).tanh()


def steps_during(work: Callable[[], object]) -> tuple[list[float], float]:
    """Returns the seconds of each step while another thread does the work, and those of the work."""
    step, steps = partial(decode_step, torch.eye(128)), []
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(seconds, work)
        while not working.done():
            steps.append(seconds(step))
    return steps, working.result()


def compare_rates(transport: Callable[[], object], plain: Callable[[], object]) -> None:
    rounds = [(seconds(transport), seconds(plain)) for _ in range(ROUNDS)]
    ours, theirs = (BYTES / median(column) / 1e9 for column in zip(*rounds, strict=True))
    ratios = sorted(b / a for a, b in rounds)
    print(f"{BYTES >> 20} MiB: transport {ours:.1f} GB/s, plain socket {theirs:.1f} GB/s")
    print(f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f} in {ROUNDS} rounds)")


def compare_steps(**works: Callable[[], object]) -> None:
    rounds = [[steps_during(work) for work in works.values()] for _ in range(ROUNDS)]
    for name, column in zip(works, zip(*rounds, strict=True), strict=True):
        steps = [step * 1e3 for some, _ in column for step in some]
        longest = median(max(some) * 1e3 for some, _ in column)
        print(
            f"decoding beside {name}, for {median(took for _, took in column) * 1e3:.0f} ms: "
            f"a step takes {median(steps):.1f} ms, and a round's longest {longest:.1f} ms"
        )


def main() -> None:
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs,), daemon=True).start()
    peer, address = ours.recv()
    cache, plain = Cache(), partial(plain_copy, address, memoryview(bytearray(b"\1") * BYTES))

    def transport() -> None:
        fetch(cache.some_blocks(), cache.node, [[peer]], Ticket(0, "", ""), Tcp())

    compare_rates(transport, plain)
    compare_steps(nothing=partial(time.sleep, 0.2), transport=transport, socket=plain)


if __name__ == "__main__":
    main()
