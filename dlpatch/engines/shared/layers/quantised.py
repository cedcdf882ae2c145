"""Reads quantised checkpoints into the form that the contracts' `prepare` takes."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["unpack_awq"]

# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `W4A16Linear.prepare`, from AWQ's [in, out/8], [groups, out/8] and [groups, out]."""
    return _unpack(qweight), _unpack(qzeros), scales.T.contiguous()


def _unpack(words: Tensor) -> Tensor:
    # On the host, since not every device shifts bits.
    host = words.cpu()
    columns = torch.stack([(host >> 4 * nibble & 15).to(torch.uint8) for nibble in _AWQ_NIBBLES], -1)
    return columns.flatten(1).T.contiguous().to(words.device)
