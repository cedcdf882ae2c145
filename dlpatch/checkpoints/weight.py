"""A quantised weight in the one form that every format is unpacked to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.contracts import Packed, QuantisedLinear, StaticW8A8Linear, W8A8Linear

__all__ = ["SplitGroupError", "Weight", "as_slice"]

#: Every kernel with groups takes groups of this size.
_SMALLEST_GROUP = 32


class SplitGroupError(ValueError):
    """The chosen inputs begin or end inside a group."""


@dataclass(frozen=True, eq=False)
class Weight:
    """The tensors are on the host."""

    op: type[QuantisedLinear[Any]]
    #: [out, in], as the op's `prepare` takes them.
    values: Tensor
    #: float32 [out, groups].
    scales: Tensor
    #: uint8 [out, groups], if the op has zero points.
    zeros: Tensor | None = None
    #: The step and the zero point of the inputs, if the op rounds them in fixed steps.
    input_rounding: tuple[float, ...] = ()
    #: The group of each input, if groups are not runs of equal length.
    group_of: Tensor | None = None
    #: A bias that the format has folded into its other tensors, float32 [out].
    bias: Tensor | None = None
    #: The input that each column of `values` multiplies, if they are not in order. `in_runs` makes it.
    order: Tensor | None = None

    @property
    def group_size(self) -> int | None:
        """The inputs that share a scale, or None for a scale by channel."""
        return self.values.shape[1] // self.scales.shape[1] if self.scales.shape[1] > 1 else None

    def arguments(self, dtype: torch.dtype) -> Packed:
        """Returns the arguments of the op's `prepare`, for a model in `dtype`. Call `in_runs` first."""
        if self.zeros is not None:
            parts = [self.values, self.zeros, self.scales.to(dtype)]
        elif self.op in (W8A8Linear, StaticW8A8Linear):
            steps = (self.scales.new_tensor([value]) for value in self.input_rounding)
            parts = [self.values, self.scales[:, 0], *steps]
        else:
            parts = [self.values, self.scales]
        return tuple(part.contiguous() for part in parts)

    def dequantised(self) -> Tensor:
        """Returns the float32 matrix that the weight stands for."""
        runs = self.in_runs()
        matrix = self.op.dequantise(*runs.arguments(torch.float32))
        if self.group_of is None or runs.order is None:
            return matrix
        return matrix.new_zeros(self.values.shape).index_add_(1, runs.order, matrix)

    def rows(self, rows: Tensor) -> Weight:
        """Returns the weight of these outputs."""
        index = as_slice(rows) or rows
        by_row = {name: getattr(self, name) for name in ("values", "scales", "zeros", "bias")}
        return replace(self, **{name: part[index] for name, part in by_row.items() if part is not None})

    def columns(self, columns: Tensor) -> Weight:
        """Returns the weight of these inputs. Only the share with the first input keeps the bias.

        Raises `SplitGroupError` if that would split a group whose inputs are neighbours.
        """
        run, size = as_slice(columns), self.group_size
        share = replace(self, values=self.values[:, run or columns], bias=self.bias if 0 in columns else None)
        if self.group_of is not None:
            return replace(share, group_of=self.group_of[columns])
        if size is None:
            return share
        if run is None:
            return replace(share, group_of=columns // size)
        if run.start % size or run.stop % size:
            raise SplitGroupError(size)
        return share._groups(slice(run.start // size, run.stop // size))

    def in_runs(self) -> Weight:
        """Returns the weight with its columns sorted so that each group is a run of equal length."""
        if self.group_of is None:
            return self
        order = self.group_of.argsort(stable=True)
        groups, counts = self.group_of.unique(return_counts=True)
        values = self.values.gather(1, order.expand(len(self.values), -1))
        if (counts != counts[0]).any():
            # A rank has only some inputs of each group. Columns of zero weights fill up its runs.
            runs = -(-counts // _SMALLEST_GROUP)
            places = torch.arange(int(runs.max()) * _SMALLEST_GROUP, device="cpu")
            is_real = (places < counts[:, None])[places < runs[:, None] * _SMALLEST_GROUP]
            groups, source = groups.repeat_interleave(runs), is_real.cumsum(0) - 1
            zeros = self.zeros if self.zeros is not None else self._zero_values()
            padding = zeros[:, groups].repeat_interleave(_SMALLEST_GROUP, 1)
            order, values = order[source], torch.where(is_real, values[:, source], padding)
        is_sorted = as_slice(order) == slice(0, self.values.shape[1])
        return replace(self._groups(groups), values=values, group_of=None, order=None if is_sorted else order)

    def joins(self, other: Weight) -> bool:
        """Tells whether one call of the op can serve the outputs of both. Call `in_runs` first."""
        if self.order is None or other.order is None:
            has_same_order = self.order is other.order
        else:
            has_same_order = torch.equal(self.order, other.order)
        settings = [(each.op, each.group_size, each.input_rounding) for each in (self, other)]
        return has_same_order and settings[0] == settings[1]

    @staticmethod
    def joined(weights: Sequence[Weight]) -> Weight:
        """Returns one weight with the outputs of all."""
        first = weights[0]
        if len(weights) == 1:
            return first
        names = [name for name in ("values", "scales", "zeros") if getattr(first, name) is not None]
        parts: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in weights]) for name in names}
        if any(each.bias is not None for each in weights):
            biases = [each.scales[:, 0] * 0 if each.bias is None else each.bias for each in weights]
            parts["bias"] = torch.cat(biases)
        return replace(first, **parts)

    def _groups(self, groups: Tensor | slice) -> Weight:
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return replace(self, scales=self.scales[:, groups], zeros=zeros)

    def _zero_values(self) -> Tensor:
        """Returns the value that stands for zero, [out, groups], for an op without zero points."""
        is_shifted = self.op.rounds_inputs and self.op.bits == 4
        return self.values.new_full(self.scales.shape, 8 if is_shifted else 0)


def as_slice(indices: Tensor) -> slice | None:
    """Returns the slice that takes the same without a copy, if there is one."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (indices.diff() == 1).all() else None
