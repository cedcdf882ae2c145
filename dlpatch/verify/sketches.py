"""Records a sketch of each decoder layer's output, in the same way in an engine and in transformers.

A sketch is a fixed random projection. It keeps distances, and is small whatever the model's width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlpatch.verify.tolerance import Array

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

__all__ = ["WIDTH", "watch_layers"]

WIDTH = 64


def watch_layers(model: Module, count: int, record: Callable[[str, int, Array], None]) -> None:
    """Calls `record(stack, layer, sketch)` whenever one of the model's `count` decoder layers has run.

    The sketch is float32 [tokens, 2, WIDTH]. Engines often return the residual apart and leave the sum to
    the next norm. So the first of the two is the layer's first result, and the second has the residual added.
    Where the layers do not return it, the adapter gives the model `dlpatch_residuals(arguments)`.
    """
    kept_apart: Callable[[list[Any]], list[Any]] = getattr(model, "dlpatch_residuals", lambda arguments: [])

    def hook(stack: str, index: int, module: Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        first, *others = output if isinstance(output, tuple | list) else [output]
        if not hasattr(first, "shape"):
            return  # a handle for a sum across ranks that is still to come
        others = [other for other in others if other is not None] or kept_apart([*args, *kwargs.values()])
        residuals = [other for other in others[:1] if getattr(other, "shape", None) == first.shape]
        alone = _sketch(first)
        record(stack, index, np.stack([alone, alone + _sketch(residuals[0]) if residuals else alone], axis=1))

    # A vision tower may be as deep as the decoder, but it does not run on text.
    for name, stack in _stacks(model, count, ""):
        for index, layer in enumerate(stack.children()):
            layer.register_forward_hook(partial(hook, name, index), with_kwargs=True)


def _stacks(module: Module, count: int, name: str) -> Iterator[tuple[str, Module]]:
    """Yields the outermost lists of that many modules. A list inside one of them holds experts."""
    from torch.nn import ModuleList

    if isinstance(module, ModuleList):
        if len(module) == count:
            yield name, module
        return
    for child_name, child in module.named_children():
        yield from _stacks(child, count, f"{name}.{child_name}".lstrip("."))


def _sketch(states: Tensor) -> Array:
    rows = states.detach().cpu().float().numpy().reshape(-1, states.shape[-1])
    with np.errstate(invalid="ignore", over="ignore"):
        sketch: Array = rows @ _projection(rows.shape[1])
    return sketch


@cache
def _projection(size: int) -> Array:
    return np.random.RandomState(0).standard_normal((size, WIDTH)).astype(np.float32)
