"""Plain-torch forms of the Triton kernels that allocate pages before SGLang 0.5.22."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

__all__ = ["Launchable", "allocate_decode", "allocate_extend"]


class Launchable:
    """Lets a function be called as a Triton kernel is: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self._function


def allocate_extend(
    prefix_lens: Tensor, seq_lens: Tensor, last_slots: Tensor, free_pages: Tensor, out: Tensor, *sizes: int
) -> None:
    """Writes the slots of a prefill's new tokens to `out`. The last of `sizes` is the page size."""
    from sglang.srt.mem_cache.allocator.paged import alloc_extend_naive

    page_size = sizes[-1]
    needed = ((seq_lens + page_size - 1) // page_size - (prefix_lens + page_size - 1) // page_size).sum()
    # If there are too few pages, the caller reports that after the launch.
    if needed <= len(free_pages):
        alloc_extend_naive(prefix_lens, seq_lens, last_slots, free_pages, out, page_size, out.device)


def allocate_decode(
    seq_lens: Tensor, last_slots: Tensor, free_pages: Tensor, out: Tensor, *sizes: int
) -> None:
    """Writes the slot of each sequence's new token to `out`. The last of `sizes` is the page size."""
    page_size = sizes[-1]
    out.copy_(last_slots + 1)
    if len(free_pages):
        opens_page = (seq_lens - 1) % page_size == 0
        pages = free_pages[(opens_page.cumsum(0) - 1).clamp(0, len(free_pages) - 1)]
        out.copy_((pages * page_size).where(opens_page, out))
