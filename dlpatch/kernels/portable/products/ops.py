"""Linear layers, experts and LoRA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.op import Op, Packed
from dlpatch.kernels.portable.base import Portable, as_rows
from dlpatch.kernels.portable.products.launch import Gate, Weight, product, tallest_tile
from dlpatch.kernels.portable.products.rows import Routes

__all__ = ["KERNELS"]


class Linear(contracts.Linear):
    """torch's `linear` is the device's own product, which its maker has tuned."""


class _Quantised(Portable):
    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        shape = (*x.shape[:-1], len(packed[0]))
        if not x.numel():
            return x.new_empty(shape, dtype=self.spec.dtype)
        rows = as_rows(x.to(self.spec.dtype))
        return product(rows, Weight.quantised(self.name, packed), self.limits, bias).view(shape)


class W8A8Linear(_Quantised, contracts.W8A8Linear): ...


class StaticW8A8Linear(_Quantised, contracts.StaticW8A8Linear): ...


class W4A8Linear(_Quantised, contracts.W4A8Linear): ...


class W4A16Linear(_Quantised, contracts.W4A16Linear): ...


class W8A16Linear(_Quantised, contracts.W8A16Linear): ...


class Fp8Linear(_Quantised, contracts.Fp8Linear): ...


class Fp4Linear(_Quantised, contracts.Fp4Linear): ...


class _Experts(Portable):
    """Three launches, and one more to sort the rows of all but the smallest steps."""

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Any,
        down: Any,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        spec, limits = self.spec, self.limits
        if not (ids.numel() and spec.held):
            return torch.zeros_like(x)
        gate = Gate(spec.activation)
        if isinstance(spec, contracts.ClampedExpertsSpec):
            gate = Gate(spec.activation, float(spec.limit), float(spec.alpha), float(spec.beta))
        first, second = (
            Weight.quantised(spec.projection, each) if self.packs else Weight.plain(each)
            for each in (gate_up, down)
        )
        routes = Routes.of(ids, spec.held, spec.experts, tallest_tile(limits, x.element_size()))
        inner = product(as_rows(x), first, limits, gate_up_bias, routes, gate)
        return routes.add_up(product(inner, second, limits, down_bias, routes), weights)


class Experts(_Experts, contracts.Experts): ...


class QuantisedExperts(_Experts, contracts.QuantisedExperts): ...


class ClampedExperts(_Experts, contracts.ClampedExperts): ...


class QuantisedClampedExperts(_Experts, contracts.QuantisedClampedExperts): ...


class Lora(Portable, contracts.Lora):
    """Adapters are experts of which a token has one, so a step reads only those that it uses."""

    def __call__(self, x: Tensor, down: Tensor, up: Tensor, adapters: Tensor) -> Tensor:
        if not (len(x) and len(down)):
            return x.new_zeros(len(x), up.shape[1])
        limits, slots = self.limits, len(down)
        routes = Routes.of(adapters[:, None], range(slots), slots, tallest_tile(limits, x.element_size()))
        inner = product(as_rows(x), Weight.plain(down), limits, routes=routes)
        return routes.add_up(product(inner, Weight.plain(up), limits, routes=routes), None)


KERNELS: tuple[type[Op[Any]], ...] = (
    *(Linear, W8A8Linear, StaticW8A8Linear, W4A8Linear, W4A16Linear, W8A16Linear, Fp8Linear, Fp4Linear),
    *(Experts, QuantisedExperts, ClampedExperts, QuantisedClampedExperts, Lora),
)
