"""Weights that a kernel has rearranged in place, into a layout that only its device's ops can read."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

__all__ = ["note_rearranged", "restore_layouts"]

#: Each weight's way back, and the loader that it had.
_rearranged = WeakTensorKeyDictionary()
#: Every engine loads a part of a parameter through this attribute.
_LOADER = "weight_loader"


def note_rearranged(weight: Tensor, undo: Callable[[Tensor], object]) -> None:
    """Records how `weight` gets its plain layout back, which happens before an engine loads it again.

    The kernel must then rearrange it anew at its next call.
    """
    if weight in _rearranged:
        return
    loader = vars(weight).get(_LOADER)
    _rearranged[weight] = undo, loader
    if loader is not None:

        @wraps(loader)
        def load_into_plain(*args: Any, **kwargs: Any) -> Any:
            restore_layouts()
            return loader(*args, **kwargs)

        vars(weight)[_LOADER] = load_into_plain


def restore_layouts() -> bool:
    """Makes every weight plain. Call it before writing to a part of one, or touching its bytes.

    The weights move in memory, so graphs that read them must be dropped. Returns whether any has moved.
    """
    has_moved = bool(_rearranged)
    for weight, (undo, loader) in list(_rearranged.items()):
        undo(weight)
        del _rearranged[weight]
        if loader is not None:
            vars(weight)[_LOADER] = loader
    return has_moved
