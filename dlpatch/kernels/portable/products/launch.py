"""Describes a weight to the kernel, and chooses the tile of a product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import NamedTuple

from torch import Tensor

from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Packed
from dlpatch.kernels.portable.base import Tile, cdiv, padded
from dlpatch.kernels.portable.products.kernel import multiply
from dlpatch.kernels.portable.products.rows import Routes, rounded, rows_per_tile

__all__ = ["Gate", "Weight", "product", "tallest_tile"]

_BAND = 8


class _Format(NamedTuple):
    name: str
    bits: int
    #: What the op's `prepare` returns after the values.
    parts: tuple[str, ...]
    rounds_rows: bool = False


_FORMATS = {
    "w8a8_linear": _Format("int8", 8, ("scales",), rounds_rows=True),
    "static_w8a8_linear": _Format("int8", 8, ("scales", "fixed_step", "fixed_zero")),
    "w4a8_linear": _Format("int4", 4, ("scales",), rounds_rows=True),
    "w4a16_linear": _Format("unsigned", 4, ("zeros", "scales")),
    "w8a16_linear": _Format("unsigned", 8, ("zeros", "scales")),
    "fp8_linear": _Format("fp8", 8, ("scales",)),
    "fp4_linear": _Format("fp4", 4, ("scales",)),
}


@dataclass(frozen=True)
class Weight:
    """A matrix [out, in] or a stack of them, in the reference's packing, so that a layer can fall back."""

    values: Tensor
    format: _Format
    scales: Tensor | None = None
    zeros: Tensor | None = None
    fixed_step: Tensor | None = None
    fixed_zero: Tensor | None = None

    @property
    def groups(self) -> int:
        """How many scales an output has."""
        return 1 if self.scales is None else self.scales.numel() // self.values.shape[:-1].numel()

    @classmethod
    def plain(cls, values: Tensor) -> Weight:
        return cls(values.contiguous(), _Format("float", 8 * values.element_size(), ()))

    @classmethod
    def quantised(cls, op: str, packed: Packed) -> Weight:
        values, *parts = (part.contiguous() for part in packed)
        return cls(values, _FORMATS[op], **dict(zip(_FORMATS[op].parts, parts, strict=True)))


class Gate(NamedTuple):
    """The activation that ends a product. With a limit, it is that of `ClampedExperts`."""

    kind: str | None = None
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0


def tallest_tile(limits: Limits, itemsize: int) -> int:
    """Returns the most rows of a tile. Its results pass through shared memory, in float32."""
    return 128 if itemsize == 2 and limits.shared_memory >= 128 * 128 * 4 else 64


@cache
def _tile(rows: int, is_narrow: bool, inputs: int, kind: _Format, itemsize: int, shared_memory: int) -> Tile:
    x_size = 1 if kind.rounds_rows else itemsize
    if rows == 16:
        # The weights' traffic is all that counts: many programs, each with long loads in flight.
        columns, depth, warps = 32 if is_narrow else 64, 256 // itemsize, 4
    else:
        columns, depth, warps = 256 // itemsize, 128 // x_size, 8 if rows == 128 else 4
    depth = min(depth, padded(inputs, 32))
    while True:
        step = depth * (rows * x_size + columns * kind.bits // 8)
        # What is converted after its load passes through shared memory once more.
        converted = (
            0
            if kind.name == "float" or kind is _FORMATS["w8a8_linear"]
            else depth * (rows + columns) * itemsize
        )
        stages = min(4, (shared_memory - converted) // step)
        if stages >= 3 or depth == 32:
            return Tile(rows, columns, depth, warps, max(stages, 1))
        depth //= 2


def product(
    x: Tensor,
    weight: Weight,
    limits: Limits,
    bias: Tensor | None = None,
    routes: Routes | None = None,
    gate: Gate = Gate(),  # noqa: B008 - a tuple
) -> Tensor:
    """Multiplies x. With routes, x has a row for each token or choice, and the result for each choice."""
    inputs, lines, itemsize = x.shape[1], weight.values.shape[-2], x.element_size()
    count, outputs = routes.ids.numel() if routes else len(x), lines // 2 if gate.kind else lines
    out, steps = x.new_empty(count, outputs), None
    if weight.format.rounds_rows:
        x, steps = rounded(x)
    rows = routes.rows_per_tile if routes else min(rows_per_tile(count), tallest_tile(limits, itemsize))
    tiles = routes.tiles if routes else cdiv(count, rows)
    is_narrow = rows == 16 and min(tiles, count) * cdiv(lines, 64) < limits.cores
    tile = _tile(rows, is_narrow, inputs, weight.format, itemsize, limits.shared_memory)
    group = inputs // weight.groups
    band, held = min(_BAND, tiles), routes.held if routes else range(1)
    places = (routes.ids, routes.order, routes.spans) if routes else (None, None, None)
    multiply[band * cdiv(lines, tile.columns), cdiv(tiles, band)](
        x, steps, weight.values, weight.scales, weight.zeros, weight.fixed_step, weight.fixed_zero,
        None if bias is None else bias.contiguous(), out, *places,
        count, tiles, band, held.start, x.stride(0),
        len(held), count // len(x), inputs, outputs, weight.format.name, weight.format.bits,
        group, gcd(group, tile.depth), *gate, *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
