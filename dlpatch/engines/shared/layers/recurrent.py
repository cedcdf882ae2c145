"""The middle of a recurrent layer: a short convolution, then a recurrent op, each with its state."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["Convolution", "DeltaMixer", "ScanMixer", "StateRow", "allocate_states", "slot_bytes"]


class StateRow(NamedTuple):
    """What one slot takes in one of a layer's recurrent states."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The axis of `shape` that tensor parallelism splits. None if it splits none in a plain way.
    split_axis: int | None = 0
    #: The widths of the stretches of that axis, if each is split on its own.
    segments: tuple[int, ...] = ()


def slot_bytes(rows: Iterable[StateRow]) -> int:
    return sum(math.prod(row.shape) * row.dtype.itemsize for row in rows)


def allocate_states(rows: Iterable[StateRow], slots: int, context: Context) -> tuple[Tensor, ...]:
    """Returns a state for each row. Slot 0 is for padding."""
    # An op ignores the slot of a new sequence, and torch.empty pages use no RAM until they are written.
    make, device = torch.empty if context.device.is_host else torch.zeros, context.device.torch_device
    return tuple(make(slots, *row.shape, dtype=row.dtype, device=device) for row in rows)


class Convolution:
    """A short convolution, with a weight in the shape that torch's Conv1d has, or without its middle axis."""

    def __init__(self, context: Context, spec: contracts.ConvSpec, segments: Iterable[int] = ()) -> None:
        widths = tuple(segments)
        self.rows = (StateRow(spec.state_shape, spec.dtype, 1 if widths else None, widths),)
        self._op = context.build(contracts.CausalConv1d, spec)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: Batch) -> Tensor:
        return self._op(x, weight.flatten(1), bias, state, batch)


class DeltaMixer:
    """Convolves query, key and value, which lie side by side, and runs the gated delta rule on them."""

    def __init__(self, context: Context, spec: contracts.GatedDeltaSpec, conv_width: int) -> None:
        self._spec = spec
        self._sizes = [spec.key_heads * spec.key_dim] * 2 + [spec.value_heads * spec.value_dim]
        conv = contracts.ConvSpec(
            dtype=spec.dtype, channels=sum(self._sizes), width=conv_width, chain=spec.chain
        )
        self._conv = Convolution(context, conv, self._sizes)
        self._delta = context.build(contracts.GatedDelta, spec)
        self.rows = (*self._conv.rows, StateRow(spec.state_shape, spec.state_dtype))

    def __call__(
        self,
        mixed: Tensor,
        dt: Tensor,
        beta: Tensor,
        *,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Iterable[Tensor],
        batch: Batch,
    ) -> Tensor:
        """Returns [tokens, value_heads, value_dim]. `states` has a tensor for each of `rows`."""
        spec, (conv_state, state) = self._spec, states
        parts = self._conv(mixed, conv_weight, conv_bias, conv_state, batch).split_with_sizes(self._sizes, -1)
        query, key = (x.unflatten(-1, (spec.key_heads, -1)) for x in parts[:2])
        value = parts[2].unflatten(-1, (spec.value_heads, -1))
        gates = (spec.value_heads, spec.key_dim) if spec.decay_by_channel else (spec.value_heads,)
        dt, dt_bias = dt.reshape(len(value), *gates), dt_bias.view(gates)
        return self._delta(query, key, value, dt, beta, a_log.view(-1), dt_bias, state, batch)


class ScanMixer:
    """Convolves x, b and c, which lie side by side, and runs Mamba2's scan on them."""

    def __init__(self, context: Context, spec: contracts.ScanSpec, conv_width: int) -> None:
        self._spec = spec
        self._sizes = [spec.heads * spec.head_dim] + [spec.groups * spec.state_size] * 2
        conv = contracts.ConvSpec(
            dtype=spec.dtype, channels=sum(self._sizes), width=conv_width, chain=spec.chain
        )
        self._conv = Convolution(context, conv, self._sizes)
        self._scan = context.build(contracts.SelectiveScan, spec)
        self.rows = (*self._conv.rows, StateRow(spec.state_shape, spec.state_dtype))

    def __call__(
        self,
        mixed: Tensor,
        dt: Tensor,
        *,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        a: Tensor,
        d: Tensor,
        dt_bias: Tensor,
        states: Iterable[Tensor],
        batch: Batch,
    ) -> Tensor:
        """Returns [tokens, heads, head_dim]. `states` has a tensor for each of `rows`."""
        spec, (conv_state, state) = self._spec, states
        parts = self._conv(mixed, conv_weight, conv_bias, conv_state, batch).split_with_sizes(self._sizes, -1)
        b, c = (each.unflatten(-1, (spec.groups, -1)) for each in parts[1:])
        return self._scan(parts[0].unflatten(-1, (spec.heads, -1)), dt, b, c, a, d, dt_bias, state, batch)
