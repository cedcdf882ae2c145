"""Layers whose weights are packed for the vendor's kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.checkpoints.weight import Weight
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.experts import ExpertsCall, one_at_a_time
from dlpatch.engines.shared.quantised.matrix import Matrix, Part
from dlpatch.kernels import contracts, fallbacks
from dlpatch.kernels.contracts import ClampedExpertsSpec, ExpertsSpec, Linear, LinearSpec

__all__ = ["PackedExperts", "PackedLinear", "Packing"]


class Packing(torch.nn.Module):
    """Holds the packed tensors as parameters, so that they follow when an engine frees or counts weights."""

    def __init__(self, context: Context, like: Tensor) -> None:
        super().__init__()
        self._context, self._dtype, self._device = context, like.dtype, like.device

    def _keep(self, tensor: Tensor) -> Tensor:
        parameter = torch.nn.Parameter(tensor.to(self._device), requires_grad=False)
        self.register_parameter(f"packed_{len(self._parameters)}", parameter)
        return parameter

    def _arguments(self, weight: Weight) -> list[Tensor]:
        # A copy, because a kernel may keep its argument, which may be a view of the checkpoint's file.
        return [part.to(self._device, copy=True) for part in weight.arguments(self._dtype)]

    def _projection(self, parts: Sequence[Part]) -> Callable[..., Tensor]:
        products = [self._product(part) for part in parts]
        return products[0] if len(products) == 1 else _Fused(products)

    def _product(self, part: Part) -> _Product:
        if isinstance(part, Tensor):
            spec = LinearSpec(dtype=self._dtype, in_features=part.shape[1], out_features=len(part))
            return _Product(self._context.build(Linear, spec), self._keep(part), len(part))
        out, width = part.values.shape
        kernel = self._context.build(part.op, part.op.spec_for(self._dtype, width, out, part.group_size))
        packed = tuple(map(self._keep, kernel.prepare(*self._arguments(part))))
        order = None if part.order is None else self._keep(part.order)
        bias = None if part.bias is None else self._keep(part.bias.to(self._dtype))
        return _Product(kernel, packed, out, order, bias)


@dataclass(frozen=True)
class _Product:
    kernel: Any
    weight: Any
    outputs: int
    order: Tensor | None = None
    bias: Tensor | None = None

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.bias is not None:
            bias = self.bias if bias is None else bias + self.bias
        product: Tensor = self.kernel(
            x if self.order is None else x.index_select(-1, self.order), self.weight, bias
        )
        return product


@dataclass(frozen=True)
class _Fused:
    """A layer that the engine has fused from parts which the checkpoint quantises differently."""

    products: Sequence[_Product]

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        sizes = [product.outputs for product in self.products]
        biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
        return torch.cat([product(x, part) for product, part in zip(self.products, biases, strict=True)], -1)


class PackedLinear(Packing):
    """`project(x, bias)` computes the layer."""

    def __init__(self, context: Context, matrix: Matrix) -> None:
        super().__init__(context, matrix.parameter)
        self.project = self._projection(matrix.parts())


class PackedExperts(Packing):
    """`kernel(x, weights, ids, gate_up, down)` computes the experts. Clamped ones take their biases too.

    With `one_by_one`, or if the experts differ, `gate_up` and `down` hold a function for each expert, as
    `plain_experts` takes them. That also serves other activations, biases and adapters, but not graphs.
    """

    kernel: Callable[..., Tensor]
    gate_up: Any
    down: Any
    #: All tensors, if each has the held experts on its first axis, so that an expert can move.
    by_expert: tuple[Tensor, ...] | None = None

    def __init__(
        self, context: Context, gate_up: Matrix, down: Matrix, spec: ExpertsSpec, one_by_one: bool
    ) -> None:
        super().__init__(context, gate_up.parameter)
        if not one_by_one and self._stack(gate_up, down, spec):
            return
        if not one_by_one:
            fallbacks.record(_op_for(spec)[0].name, "the experts of one layer are not all quantised alike")
        self.gate_up, self.down = (
            [self._projection(matrix.parts(expert)) for expert in range(len(spec.held))]
            for matrix in (gate_up, down)
        )
        self.kernel = one_at_a_time(spec)

    def _stack(self, gate_up: Matrix, down: Matrix, spec: ExpertsSpec) -> bool:
        """Packs the experts for one op, one at a time to save memory. Returns False if they differ."""
        held, kernel, orders = len(spec.held), None, []
        contract, spec_class = _op_for(spec)
        stacks: list[list[Tensor]] = [[], []]
        for expert in range(held):
            pair = _plain_pair(gate_up.parts(expert), down.parts(expert), spec)
            if pair is None:
                return False
            size = pair[0].group_size or pair[1].group_size
            own = spec_class(**vars(spec), projection=pair[0].op.name, group_size=size)
            kernel = kernel or self._context.build(contract, own)
            if own != kernel.spec:
                return False
            orders.append(pair[0].order)
            for stack, weight in zip(stacks, pair, strict=True):
                packed = kernel.prepare(*(part[None] for part in self._arguments(weight)))
                stack[:] = stack or [part.new_empty((held, *part.shape[1:])) for part in packed]
                for whole, part in zip(stack, packed, strict=True):
                    whole[expert : expert + 1] = part
        if kernel is None:
            return False
        self.gate_up, self.down = (tuple(map(self._keep, stack)) for stack in stacks)
        self.kernel = kernel
        if any(order is not None for order in orders):
            in_order = torch.arange(spec.hidden_size, device="cpu")
            table = in_order.repeat(spec.experts, 1)
            table[spec.held.start : spec.held.stop] = torch.stack(
                [in_order if it is None else it for it in orders]
            )
            self.kernel = _reordering(kernel, self._keep(table))
        else:
            self.by_expert = (*self.gate_up, *self.down)
        return True


def _op_for(spec: ExpertsSpec) -> tuple[Any, Any]:
    """Returns the op for such experts with quantised weights, and the class of its spec."""
    if isinstance(spec, ClampedExpertsSpec):
        return contracts.QuantisedClampedExperts, contracts.QuantisedClampedExpertsSpec
    return contracts.QuantisedExperts, contracts.QuantisedExpertsSpec


def _plain_pair(gate_up: list[Part], down: list[Part], spec: ExpertsSpec) -> tuple[Weight, Weight] | None:
    """Returns an expert's projections, if `QuantisedExperts` can take them."""
    first, second, *others = *gate_up, *down
    if others or not (isinstance(first, Weight) and isinstance(second, Weight)) or first.op is not second.op:
        return None
    widths = (first.values.shape[1], second.values.shape[1])
    size = first.group_size or second.group_size
    if (
        widths != (spec.hidden_size, spec.intermediate_size)
        or first.bias is not None
        or second.bias is not None
    ):
        return None
    if size and any(
        (each.group_size or width) != size for each, width in zip((first, second), widths, strict=True)
    ):
        return None
    if second.order is not None and isinstance(spec, ClampedExpertsSpec) and spec.biased:
        return None
    if second.order is not None:
        # The first projection gives its outputs in the order in which the second takes them.
        first = first.rows(torch.cat((second.order, second.order + spec.intermediate_size)))
    return first, replace(second, order=None)


def _reordering(experts: Callable[..., Tensor], orders: Tensor) -> ExpertsCall:
    """Gives each expert its inputs in an order of its own. `orders` is [experts, hidden]."""

    def call(x: Tensor, weights: Tensor, ids: Tensor, *parameters: Any) -> Tensor:
        order = orders.index_select(0, ids.flatten()).unflatten(0, tuple(ids.shape))
        rows = x[:, None].expand(order.shape).gather(-1, order).flatten(0, 1)
        outputs = experts(rows, weights.reshape(-1, 1), ids.reshape(-1, 1), *parameters)
        return outputs.view(order.shape).sum(1)

    return call
