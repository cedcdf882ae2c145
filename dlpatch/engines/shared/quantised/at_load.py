"""Quantises the layers of a float checkpoint once they are loaded, with one scale for each output."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dlpatch.checkpoints.description import Description
from dlpatch.checkpoints.weight import Weight
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.quantised.matrix import Matrix, Part
from dlpatch.errors import UnsupportedError
from dlpatch.kernels import contracts

__all__ = ["matrix_class"]

_LARGEST = {"fp8": 448, "int8": 127}


def matrix_class(description: Description, context: Context) -> Callable[..., Matrix]:
    """Returns what stands before the loader of each parameter that may be quantised."""
    if description.at_load == "fp8" and not context.dispatcher.offers(contracts.Fp8Linear):
        raise UnsupportedError(
            f"Vendor {context.vendor.name} has no kernel for FP8 weights, so rounding to them would save "
            f"nothing. Choose int8 for {description.file}, or leave it out."
        )
    return partial(_Rounding, description.at_load) if description.at_load else Matrix


class _Rounding(Matrix):
    """Takes float rows, and gives them to the packing as if the checkpoint had them quantised."""

    def __init__(self, scheme: str, parameter: Tensor, on_piece: Callable[[], None]) -> None:
        super().__init__(parameter, on_piece)
        self._scheme = scheme

    @property
    def has_pieces(self) -> bool:
        return self.has_floats

    def parts(self, expert: int = 0) -> list[Part]:
        rows = self._by_expert()[expert].to("cpu", torch.float32)
        if self.is_interleaved:
            rows = torch.cat((rows[0::2], rows[1::2]))
        largest = _LARGEST[self._scheme]
        scales = rows.abs().amax(1, keepdim=True) / largest
        scales = scales.where(scales > 0, 1)
        if self._scheme == "int8":
            return [Weight(contracts.W8A8Linear, (rows / scales).round().to(torch.int8), scales)]
        # A kernel may keep the scales in 16 bits. A power of two stays exact there.
        scales = scales.log2().ceil().exp2()
        values = (rows / scales).clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
        return [Weight(contracts.Fp8Linear, values, scales)]
