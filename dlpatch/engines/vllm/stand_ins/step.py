"""What the host knows of the current step, and the indexing that the stand-ins share.

A kernel reads its sizes on the device. torch needs them on the host, where reading them would be a wait.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Known", "known", "num_tokens", "spread", "store"]


@dataclass
class Known:
    """The runner fills this in before each step. Where it has None, a stand-in asks the device."""

    num_tokens: int | None = None
    #: The most drafts that one request has.
    num_drafts: int | None = None
    #: No request is longer after the step.
    longest: int | None = None
    is_greedy: bool = False
    #: No request that has a top-k has a larger one.
    max_top_k: int | None = None
    #: Each request is past its prefill, and has one token. Most steps are, so they take shorter paths.
    is_decode: bool = False


known = Known()


def num_tokens(query_starts: Tensor, num_requests: int) -> int:
    return int(query_starts[num_requests]) if known.num_tokens is None else known.num_tokens


def spread(starts: Tensor, num_requests: int, num_rows: int) -> tuple[Tensor, Tensor]:
    """Returns the request of each row, and the row's place in it. Rows past the end continue the last one."""
    rows = torch.arange(num_rows, device=starts.device)
    if num_rows == num_requests:
        return rows, torch.zeros_like(rows)
    firsts = starts[:num_requests].long()
    requests = torch.searchsorted(firsts, rows, right=True) - 1
    return requests, rows - firsts[requests]


def store(target: Tensor, places: Tensor, values: Tensor, mask: Tensor) -> None:
    """Writes integers to those places of the flattened `target` where `mask` is true.

    Selecting by a mask would wait for the device. So this adds differences, and zeros for the rest.
    """
    flat, places = target.view(-1), (places * mask).flatten()
    differences = (values.flatten().to(flat.dtype) - flat[places]) * mask.flatten()
    flat.index_add_(0, places, differences)
