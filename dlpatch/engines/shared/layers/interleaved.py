"""Experts whose first projection alternates between gates and values, as gpt-oss stores it.

The ops take all gates first. So the rows are sorted in place, and put back for the time of a later load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.layouts import restore_layouts

__all__ = ["keep_gates_separate", "separate_gates"]

_MARK = "dlpatch_was_interleaved"


def separate_gates(*parameters: Tensor | None) -> None:
    """Sorts loaded weights or biases, [experts, 2 * intermediate, ...]. A packed weight is sorted already."""
    for parameter in parameters:
        if parameter is not None and parameter.numel():
            vars(parameter)[_MARK] = True
            _transpose_rows([parameter], (-1, 2))


def keep_gates_separate(model: Any) -> None:
    """Lets the model's `load_weights` go on writing the checkpoint's order into sorted parameters."""
    parameters = [parameter for parameter in model.parameters() if _MARK in vars(parameter)]
    if not parameters:
        return
    load_weights: Callable[..., Any] = model.load_weights

    def load(*args: Any, **kwargs: Any) -> Any:
        restore_layouts()
        _transpose_rows(parameters, (2, -1))
        try:
            return load_weights(*args, **kwargs)
        finally:
            _transpose_rows(parameters, (-1, 2))

    model.load_weights = load


@torch.no_grad()
def _transpose_rows(parameters: Iterable[Tensor], grid: tuple[int, int]) -> None:
    for parameter in parameters:
        # One expert at a time, because each needs a copy.
        for rows in parameter.data:
            order = torch.arange(len(rows), device="cpu").view(grid).T.flatten()
            rows.copy_(rows.index_select(0, order.to(rows.device)))
