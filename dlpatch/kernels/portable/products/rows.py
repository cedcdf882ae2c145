"""What happens to rows around a product: rounding to int8, sorting by matrix, and each token's sum."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels.portable.base import cdiv, padded, warps_for
from dlpatch.kernels.portable.functions import nearest

__all__ = ["Routes", "rounded", "rows_per_tile"]


@triton.jit
def _round(
    x: tl.tensor, out: tl.tensor, steps: tl.tensor, x_stride: tl.tensor, SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    largest = tl.zeros([WIDTH], tl.float32)
    for start in range(0, SIZE, WIDTH):
        values = tl.load(x + row * x_stride + start + offset, offset < SIZE - start, 0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    step = tl.div_rn(tl.maximum(tl.max(largest), 1e-30), 127.0)
    tl.store(steps + row, step)
    for start in range(0, SIZE, WIDTH):
        inside = offset < SIZE - start
        values = tl.load(x + row * x_stride + start + offset, inside, 0.0)
        tl.store(out + row * SIZE + start + offset, nearest(tl.div_rn(values.to(tl.float32), step)), inside)


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows in int8, and the step of each."""
    out, steps = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    width = min(padded(x.shape[1]), 4096)
    _round[(len(x),)](x, out, steps, x.stride(0), x.shape[1], width, num_warps=warps_for(width))
    return out, steps


@triton.jit(do_not_specialize=["count", "tiles", "first_held", "rows"])
def _sort(
    ids: tl.tensor, order: tl.tensor, spans: tl.tensor, count: tl.tensor, tiles: tl.tensor,
    first_held: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each matrix's program lists its own rows, after those of the matrices before it. Nothing is atomic."""
    matrix, offset = tl.program_id(0), tl.arange(0, WIDTH)
    earlier = tl.zeros([WIDTH], tl.int32)
    for start in range(0, count, WIDTH):
        named = tl.load(ids + start + offset, offset < count - start, -1) - first_held
        earlier += ((named >= 0) & (named < matrix)).to(tl.int32)
    first = tl.sum(earlier)
    stop = first
    for start in range(0, count, WIDTH):
        is_own = tl.load(ids + start + offset, offset < count - start, -1) - first_held == matrix
        tl.store(order + stop + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + offset, is_own)
        stop += tl.sum(is_own.to(tl.int32))
    # Each matrix may leave a tile partly empty, so this is where its tiles begin at the latest.
    first_tile = first // rows + matrix
    stop_tile = tl.where(matrix == tl.num_programs(0) - 1, tiles, stop // rows + matrix + 1)
    for start in range(first_tile, stop_tile, WIDTH):
        tile = start + offset
        tl.store(spans + 3 * tile, matrix, tile < stop_tile)
        tl.store(spans + 3 * tile + 1, first + (tile - first_tile) * rows, tile < stop_tile)
        tl.store(spans + 3 * tile + 2, stop, tile < stop_tile)


@triton.jit(do_not_specialize=["first_held"])
def _add_up(
    x: tl.tensor, weights: tl.tensor, ids: tl.tensor, out: tl.tensor, first_held: tl.tensor,
    HELD: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    row, column = token * TOP_K + choice, tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    matrix = tl.load(ids + row, choice < TOP_K, -1) - first_held
    is_held = (matrix >= 0) & (matrix < HELD)
    values = tl.load(x + row * SIZE + column[None, :], is_held & (column[None, :] < SIZE), 0.0).to(tl.float32)
    if weights is not None:
        values *= tl.load(weights + row, is_held, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + column, tl.sum(values, 0), column < SIZE)


def rows_per_tile(rows: float) -> int:
    """Returns the height of a tile for a matrix that meets about that many rows."""
    return 16 if rows <= 16 else 64 if rows <= 96 else 128


@dataclass(frozen=True)
class Routes:
    """Says which matrix of a stack each choice of each token meets. There is a row for each choice."""

    #: [tokens, top_k], contiguous. A row whose id is not in `held` is never computed or read.
    ids: Tensor
    held: range
    tiles: int
    rows_per_tile: int
    #: The rows by matrix, and each tile's matrix with its span of that order. None: a tile for each row.
    order: Tensor | None = None
    spans: Tensor | None = None

    @classmethod
    def of(cls, ids: Tensor, held: range, matrices: int, tallest: int) -> Routes:
        """Sorts the rows. The ids choose among `matrices`, and a tile has at most `tallest` rows."""
        ids, count = ids.contiguous(), ids.numel()
        if len(ids) == 1 or 4 * count <= matrices:
            # Hardly any two rows meet the same matrix, so sorting would save less than its launch costs.
            return cls(ids, held, count, rows_per_tile(1))
        rows = min(rows_per_tile(count / matrices), tallest)
        tiles = count // rows + len(held)
        order, spans = ids.new_empty(count, dtype=torch.int32), ids.new_empty(tiles, 3, dtype=torch.int32)
        _sort[(len(held),)](ids, order, spans, count, tiles, held.start, rows, 1024)
        return cls(ids, held, tiles, rows, order, spans)

    def add_up(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        """Returns each token's sum of its rows, in float32 and in a fixed order."""
        (tokens, top_k), size = self.ids.shape, rows.shape[1]
        out, width = rows.new_empty(tokens, size), min(padded(size), max(64, 2048 // padded(top_k)))
        _add_up[tokens, cdiv(size, width)](
            rows, None if weights is None else weights.contiguous(), self.ids, out, self.held.start,
            len(self.held), top_k, size, padded(top_k), width,
        )  # fmt: skip
        return out
