"""What a vendor's device and kernels can take, as data that every adapter obeys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

__all__ = ["CacheLayout", "Limits"]

CacheLayout = Literal["token_major", "head_major", "nz"]


@dataclass(frozen=True)
class Limits:
    """The limits of one device. Its fields are keys of `dlpatch verify --json`."""

    #: Names of the torch dtypes that a model may run in, the preferred one first.
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    #: Tokens in a cache block, the preferred size first. Empty: any.
    block_sizes: tuple[int, ...] = ()
    #: The order inside a block: [token, head, dim], [head, token, dim], or [head * dim / 16, token, 16].
    #: For int8, the last has 32 in place of 16.
    cache_layout: CacheLayout = "token_major"
    #: A prefill that reads the cache may not share a batch.
    cached_prefill_runs_alone: bool = False
    #: `Device.new_graph` works, for decode batches of up to `max_graph_batch` sequences.
    captures_graphs: bool = False
    max_graph_batch: int = 256
    #: Data-parallel ranks must run the same number of tokens in a step.
    equal_tokens_across_ranks: bool = False
    #: The most tokens that a graph's block table may hold for one sequence. Longer ones decode eagerly.
    max_graph_context: int | None = None
    #: Every graph is captured at start, in memory that is set aside. Otherwise each is when first needed.
    captures_at_start: bool = True
    #: The order inside a block of an int8 latent cache, and of the rope keys beside it.
    int8_latent_layout: CacheLayout = "token_major"
    #: The bytes of fast memory that one program of a Triton kernel may use. It decides the size of tiles.
    shared_memory: int = 64 * 1024
    #: How many programs the device runs side by side. A small step is split until each has work.
    cores: int = 64

    def block_size(self, wanted: int) -> int:
        """Returns `wanted` if the kernels take it, else the preferred size."""
        return wanted if not self.block_sizes or wanted in self.block_sizes else self.block_sizes[0]

    def dtype(self, wanted: str) -> str:
        """Returns `wanted` if the device has it, else the preferred dtype."""
        return wanted if wanted in self.dtypes else self.dtypes[0]
