"""Where the values of a lazy weight come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Loaded
from dlpatch.checkpoints.weight import Weight

__all__ = ["Floats", "Source", "unpacked"]

#: Dequantising takes several float32 copies, so a large matrix is done in bands of about this many values.
_VALUES_AT_ONCE = 1 << 20


@dataclass(eq=False)
class Source:
    """One layer of the checkpoint."""

    loaded: Loaded
    #: The device has no kernel for it, so it becomes a float weight.
    is_widened: bool = False
    #: Gets the number of values that the loader takes, each time.
    on_read: Callable[[int], None] = lambda count: None

    def whole_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns these rows dequantised."""
        weight = unpacked(self)
        if weight.bias is not None:
            self.loaded.layer.stored.refuse("a bias in quant_bias, in a layer that the model keeps in float")
        width = weight.values.shape[1]
        values, step = rows.new_empty((len(rows), width), dtype=dtype), -(-_VALUES_AT_ONCE // width)
        for first in range(0, len(rows), step):
            values[first : first + step] = weight.rows(rows[first : first + step]).dequantised()
        return values


@dataclass(eq=False)
class Floats:
    """A float matrix that a loader has joined to quantised ones."""

    values: Tensor
    is_widened = True

    def on_read(self, count: int) -> None:
        """The check of the weights follows a float tensor itself."""

    def whole_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return self.values.cpu()[rows].to(dtype)


@lru_cache(maxsize=2)
def unpacked(source: Source) -> Weight:
    """A loader may take many parts of one tensor, such as one for each expert."""
    return source.loaded.unpack()
