"""A parameter that learns from what its loader is given whether it is quantised, and how."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from dlpatch.checkpoints.weight import SplitGroupError, Weight
from dlpatch.engines.shared.quantised.lazy import DIRECT_COPY, LazyWeight
from dlpatch.engines.shared.quantised.sources import Source, unpacked
from dlpatch.engines.shared.weights import marks
from dlpatch.errors import UnsupportedError

__all__ = ["Matrix", "Part", "fill_place", "hold_place", "holds_place"]

#: Some outputs of a layer: quantised, or as float rows on the device.
Part = Weight | Tensor


def hold_place(parameter: Tensor) -> None:
    """Frees the memory of a new parameter that may be quantised. It keeps its shape, dtype and device."""
    parameter.data = parameter.new_empty(()).expand(parameter.shape)


def holds_place(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.numel() > 1 and not any(parameter.stride())


def fill_place(parameter: Tensor) -> None:
    """Gives a parameter that only holds its place the memory for float values."""
    parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)


@dataclass(frozen=True)
class _Piece:
    source: Source
    rows: Tensor
    columns: Tensor

    def weight(self) -> Weight:
        try:
            return unpacked(self.source).rows(self.rows).columns(self.columns).in_runs()
        except SplitGroupError as error:
            layer = self.source.loaded.layer
            raise UnsupportedError(
                f"The {layer.stored.place()} has groups of {error} inputs, and the ranks do not divide them: "
                f"this one would get {len(self.columns)} of the {layer.shape[-1]} inputs. "
                "Use fewer tensor-parallel ranks, or expert parallelism if these are experts."
            ) from None


class Matrix:
    """Stands before the `weight_loader` of a parameter [out, in] or [experts, out, in] that holds its place.

    Float tensors fill the parameter as usual. For a quantised one, the loader runs on a meta tensor, which
    shows where it puts which rows and columns. `on_piece` is called after each such call.
    """

    def __init__(self, parameter: Any, on_piece: Callable[[], None]) -> None:
        self.parameter = parameter
        self.shape: torch.Size = parameter.shape
        #: Whether `parts` gives the even rows, and then the odd ones.
        self.is_interleaved = False
        self._loader = loader = parameter.weight_loader
        #: For each expert, by their first rows.
        self._pieces: list[dict[int, _Piece]] = [{} for _ in range(self.shape[:-2].numel())]
        self._quantised_rows = 0
        self._lock = threading.RLock()

        @wraps(loader)
        def load(param: Any, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(loaded_weight, LazyWeight):
                self._floats()
                return loader(param, loaded_weight, *args, **kwargs)
            result = loader(self._on_meta(), loaded_weight.into(self._note), *args, **kwargs)
            on_piece()
            return result

        def copy(weight: LazyWeight) -> None:
            self._note(self._on_meta().data, weight)
            on_piece()

        parameter.weight_loader, vars(parameter)[DIRECT_COPY] = load, copy

    @property
    def has_pieces(self) -> bool:
        return self._quantised_rows > 0

    @property
    def has_floats(self) -> bool:
        return self.parameter.shape == self.shape and not holds_place(self.parameter)

    @property
    def is_all_quantised(self) -> bool:
        return self._quantised_rows == self.shape[:-1].numel()

    def is_complete(self) -> bool:
        """Tells whether every row has arrived."""
        if self.is_all_quantised or not self.has_floats:
            return self.is_all_quantised
        for floats, pieces in zip(self._by_expert(), self._pieces, strict=True):
            for first, piece in pieces.items():
                floats[first : first + len(piece.rows)] = 0
        return marks.unwritten_part(self.parameter) is None

    def parts(self, expert: int = 0) -> list[Part]:
        """Returns all rows in order, in as few parts as the ops allow."""
        parts: list[Part] = []
        row = 0
        for first, piece in [*sorted(self._pieces[expert].items()), (self.shape[-2], None)]:
            if first > row:
                parts.append(self._by_expert()[expert, row:first].clone())
            if piece is not None:
                parts.append(piece.weight())
                row = first + len(piece.rows)
        return _joined(_evens_first(parts) if self.is_interleaved else parts)

    def clear(self) -> None:
        """Drops all values, once they are packed. The parameter stays, with no values, for a later load."""
        self._pieces, self._quantised_rows = [{} for _ in self._pieces], 0
        self.parameter.data = self.parameter.new_empty(0)

    def release(self) -> None:
        """Leaves a parameter that has turned out to be float to its own loader."""
        self.parameter.weight_loader = self._loader
        del vars(self.parameter)[DIRECT_COPY]

    def _by_expert(self) -> Tensor:
        floats: Tensor = self.parameter.data.view(-1, *self.shape[-2:])
        return floats

    def _floats(self) -> Tensor:
        parameter = self.parameter
        with self._lock:
            if not self.has_floats:
                parameter.data = torch.empty(self.shape, dtype=parameter.dtype, device=parameter.device)
                marks.mark(parameter)
        return parameter.data  # type: ignore[no-any-return]

    def _on_meta(self) -> Tensor:
        meta = torch.empty(self.shape, dtype=self.parameter.dtype, device="meta")
        twin: Tensor = Tensor._make_subclass(type(self.parameter), meta, False)
        vars(twin).update(vars(self.parameter))
        return twin

    def _note(self, target: Tensor, weight: LazyWeight) -> None:
        if target.dim() > 2:
            for one_target, one_weight in zip(target, weight.expand(target.shape).unbind(), strict=True):
                self._note(one_target, one_weight)  # type: ignore[arg-type]
            return
        if target.shape != weight.shape:
            raise ValueError(f"{list(weight.shape)} values do not fit {list(target.shape)}")
        out, width = self.shape[-2:]
        offset = int(target.storage_offset())
        is_whole_rows = target.stride() == (width, 1) and target.shape[1] == width and not offset % width
        blocks = weight.blocks() if is_whole_rows else None
        if blocks is None:
            self._floats().as_strided(target.shape, target.stride(), offset).copy_(weight)
            return
        expert, first = divmod(offset // width, out)
        for (source, rows, columns), run in zip(
            blocks, weight.split_with_sizes([len(it[1]) for it in blocks]), strict=True
        ):
            if source.is_widened:
                self._floats().view(-1, out, width)[expert, first : first + len(rows)].copy_(run)
            else:
                source.on_read(len(rows) * len(columns))
                with self._lock:
                    self._quantised_rows += 0 if first in self._pieces[expert] else len(rows)
                    self._pieces[expert][first] = _Piece(source, rows, columns)
            first += len(rows)


def _evens_first(parts: list[Part]) -> list[Part]:
    halves: tuple[list[Part], list[Part]] = [], []
    first = 0
    for part in parts:
        count = len(part.values if isinstance(part, Weight) else part)
        for start in range(min(2, count)):
            rows = torch.arange(start, count, 2, device="cpu")
            half = part.rows(rows) if isinstance(part, Weight) else part[start::2].contiguous()
            halves[(first + start) % 2].append(half)
        first += count
    return [*halves[0], *halves[1]]


def _joined(parts: list[Part]) -> list[Part]:
    def leader(index: int) -> int:
        """Returns the first of the parts before this one that it joins."""
        before, part = parts[index - 1], parts[index]
        is_joined = index and isinstance(before, Weight) and isinstance(part, Weight) and before.joins(part)
        return leader(index - 1) if is_joined else index

    runs: list[list[Any]] = [[parts[index] for index in run] for _, run in groupby(range(len(parts)), leader)]
    return [Weight.joined(run) if isinstance(run[0], Weight) else run[0] for run in runs]
