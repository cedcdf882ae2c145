"""A quantised weight that passes for a float tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dlpatch.checkpoints.weight import as_slice
from dlpatch.engines.shared.quantised.sources import Floats, Source

__all__ = ["DIRECT_COPY", "LazyWeight", "Sink"]

#: A parameter's attribute for a function that takes a weight which a loader copies straight into all of it.
DIRECT_COPY = "dlpatch_direct_copy"

#: Calls that only choose and arrange values.
_MOVES = frozenset(
    """__getitem__ T chunk expand flatten movedim mT narrow permute reshape select split split_with_sizes
    squeeze t tensor_split transpose unbind unflatten unsqueeze view""".split()  # noqa: SIM905
)
#: Calls that leave every value in its place.
_COPIES = frozenset({"contiguous", "cpu", "data", "detach", "to"})
#: Calls that need no value.
_QUESTIONS = frozenset(
    """__len__ device dim dtype element_size is_contiguous is_cuda is_floating_point is_meta layout nbytes
    ndim numel requires_grad shape size stride""".split()  # noqa: SIM905
)
_SOURCE_SHIFT = 32


#: Gets the destination of a copy, which is a view of a meta tensor, and the weight that is copied there.
Sink = Callable[[Tensor, "LazyWeight"], None]


@dataclass(frozen=True)
class _Origin:
    #: Each is a `Source`. Beside one, there may be `Floats`.
    sources: tuple[Any, ...]
    #: For each value, its row, with the number of its source above `_SOURCE_SHIFT`, and its column.
    rows: Tensor
    columns: Tensor
    sink: Sink | None = None


@lru_cache(maxsize=32)
def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class LazyWeight(Tensor):
    """Knows where each of its values comes from. Any call that needs the values gets them dequantised."""

    origin: _Origin

    @staticmethod
    def of(source: Source, dtype: torch.dtype) -> LazyWeight:
        layer = source.loaded.layer
        *rows, width = layer.shape
        places = torch.broadcast_tensors(_counting(prod(rows)).view(*rows, 1).clone(), _counting(width))
        return _lazy(_Origin((source,), *(it.mT if layer.is_transposed else it for it in places)), dtype)

    def into(self, sink: Sink) -> LazyWeight:
        """Returns the same weight, whose copies into a meta tensor go to `sink`."""
        return _lazy(replace(self.origin, sink=sink), self.dtype)

    def blocks(self) -> list[tuple[Any, Tensor, Tensor]] | None:
        """Returns a matrix as runs of whole rows, each with its source, rows and columns, or else None."""
        sources, rows, columns = self.origin.sources, self.origin.rows, self.origin.columns
        is_grid = not rows.stride(1) or torch.equal(rows, rows[:, :1].expand_as(rows))
        is_grid &= not columns.stride(0) or torch.equal(columns, columns[:1].expand_as(columns))
        if not is_grid:
            return None
        if len(sources) == 1:
            return [(sources[0], rows[:, 0], columns[0])]
        numbers, counts = (rows[:, 0] >> _SOURCE_SHIFT).unique_consecutive(return_counts=True)
        runs = (rows[:, 0] % (1 << _SOURCE_SHIFT)).split(counts.tolist())
        return [(sources[number], run, columns[0].clone()) for number, run in zip(numbers, runs, strict=True)]

    def dequantised(self) -> Tensor:
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if self.dim() > 2:
            return torch.stack([matrix.dequantised() for matrix in self._moved(Tensor.unbind, (), {})])
        if self.dim() == 2 and not self.origin.rows.stride(0) and self.origin.rows.stride(1):
            return self._moved(Tensor.t, (), {}).dequantised().T  # type: ignore[no-any-return]
        if self.dim() < 2 or (blocks := self.blocks()) is None:
            return self._value_by_value()
        runs = []
        for source, rows, columns in blocks:
            source.on_read(len(rows) * len(columns))
            runs.append(source.whole_rows(rows, self.dtype)[:, as_slice(columns) or columns])
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def _value_by_value(self) -> Tensor:
        rows, columns = self.origin.rows, self.origin.columns
        values = torch.empty(rows.shape, dtype=self.dtype, device="cpu")
        for number, source in enumerate(self.origin.sources):
            is_its = rows >> _SOURCE_SHIFT == number
            used, places = (rows[is_its] % (1 << _SOURCE_SHIFT)).unique(return_inverse=True)
            if len(used):
                source.on_read(len(places))
                values[is_its] = source.whole_rows(used, self.dtype)[places, columns[is_its]]
        return values

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        first = args[0] if args else None
        if name in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if isinstance(first, cls):
            dtypes = [value for value in tree_leaves((args[1:], kwargs)) if isinstance(value, torch.dtype)]
            if name in _COPIES and all(dtype.is_floating_point for dtype in dtypes):
                return first
            if name == "clone":
                return _lazy(replace(first.origin, rows=_cloned(first.origin.rows)), first.dtype)
            if name == "__setitem__":
                return first._move_rows(*args[1:])
            if name.endswith("_") and not name.endswith("__"):
                first._refuse_change()
            if name in _MOVES and not dtypes:
                return first._moved(Tensor.reshape if name == "view" else func, args[1:], kwargs)
        if name in ("cat", "concat") and all(map(_may_join, first or [None])):
            return _joined(func, args[0], args[1:], kwargs)
        if name == "copy_" and isinstance(source := args[1], cls) and source.origin.sink and args[0].is_meta:
            source.origin.sink(args[0], source)
            return first
        if name == "copy_" and (copy := vars(args[0]).get(DIRECT_COPY)):
            copy(args[1])
            return first
        args, kwargs = tree_map_only(cls, cls.dequantised, (args, kwargs))
        return func(*args, **kwargs)

    def _moved(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def lazy(rows: Tensor, columns: Tensor) -> LazyWeight:
            return _lazy(replace(self.origin, rows=rows, columns=columns), self.dtype)

        rows, columns = (func(places, *args, **kwargs) for places in (self.origin.rows, self.origin.columns))
        return lazy(rows, columns) if isinstance(rows, Tensor) else tuple(map(lazy, rows, columns))

    def _move_rows(self, index: Any, value: Any) -> None:
        """Does `self[index] = value` for whole rows of the same layer. Its views see the change."""
        origin, axes = self.origin, index if isinstance(index, tuple) else (index,)
        if not (
            isinstance(value, LazyWeight)
            and value.origin.sources == origin.sources
            and len(axes) < self.dim()
            and all(isinstance(axis, slice | int) for axis in axes)
            and not origin.rows.stride(-1)
            and torch.equal(value.origin.columns, origin.columns[index])
            and torch.equal(value.origin.rows, value.origin.rows[..., :1].expand(value.shape))
        ):
            self._refuse_change()
        origin.rows[..., 0][index] = value.origin.rows[..., 0].clone()

    def _refuse_change(self) -> NoReturn:
        # The change would go into a dequantised copy, and be lost.
        source = next(it for it in self.origin.sources if isinstance(it, Source))
        source.loaded.layer.stored.refuse("quantised values that this model changes at load")


def _cloned(places: Tensor) -> Tensor:
    """Copies no value twice that a tensor only repeats."""
    return places[tuple(slice(None if stride else 1) for stride in places.stride())].clone().expand_as(places)


def _lazy(origin: _Origin, dtype: torch.dtype) -> LazyWeight:
    # Code that gets around `__torch_function__` reads NaN, which cannot pass for a weight.
    nothing = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(origin.rows.shape)
    lazy = nothing.as_subclass(LazyWeight)
    lazy.origin = origin
    return lazy


def _may_join(part: Any) -> bool:
    return isinstance(part, LazyWeight) or (isinstance(part, Tensor) and part.dim() == 2)


def _origin_of(part: Tensor) -> _Origin:
    if isinstance(part, LazyWeight):
        return part.origin
    rows, columns = torch.broadcast_tensors(_counting(len(part))[:, None], _counting(part.shape[1]))
    return _Origin((Floats(part),), rows, columns)


def _joined(
    cat: Callable[..., Tensor], parts: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> LazyWeight:
    origins, lazy = list(map(_origin_of, parts)), next(it for it in parts if isinstance(it, LazyWeight))
    sources: tuple[Any, ...] = ()
    rows = []
    for origin in origins:
        rows.append(origin.rows + (len(sources) << _SOURCE_SHIFT))
        sources += origin.sources
    columns = cat([origin.columns for origin in origins], *args, **kwargs)
    return _lazy(_Origin(sources, cat(rows, *args, **kwargs), columns, lazy.origin.sink), lazy.dtype)
