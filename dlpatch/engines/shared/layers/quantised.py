"""Unpacks the tensors of quantised checkpoints into the form that the contracts' `prepare` takes."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["unpack_awq"]

# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the arguments of `W4A16Linear.prepare`.

    AWQ's tensors have the shapes [in, out/8], [groups, out/8] and [groups, out].
    """
    return _unpack(qweight), _unpack(qzeros), scales.T.contiguous()


def _unpack(words: Tensor) -> Tensor:
    # This runs once, on the host, so it needs neither device memory nor a device op that shifts bits.
    host = words.cpu()
    columns = torch.stack([(host >> 4 * nibble & 15).to(torch.uint8) for nibble in _AWQ_NIBBLES], -1)
    return columns.flatten(1).T.contiguous().to(words.device)
