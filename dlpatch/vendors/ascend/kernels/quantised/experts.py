"""Quantised experts: sorting the tokens, two grouped products, and putting the tokens back."""

from __future__ import annotations

from functools import cached_property
from typing import TypeVar

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.contracts import Op, Packed, QuantisedClampedExpertsSpec, QuantisedExpertsSpec
from dlpatch.kernels.ops.experts.exchange import Dispatched, TakesGroups
from dlpatch.vendors.ascend.installation import chip
from dlpatch.vendors.ascend.kernels.moe import Sorted, gated, unsupported_experts, with_bias
from dlpatch.vendors.ascend.kernels.quantised.grouped import GroupedProduct, product_for

__all__ = ["NpuQuantisedClampedExperts", "NpuQuantisedExperts"]

SpecT = TypeVar("SpecT", bound=QuantisedExpertsSpec)

_DYNAMIC = 1


class _OnNpu(Op[SpecT], TakesGroups):
    """The first base of both kernels. The second is the contract."""

    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        product = product_for(spec.projection, spec.dtype, spec.group_size)
        if product is None:
            return f"no grouped product takes weights of {spec.projection} on {chip().name}"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        return unsupported_experts(spec) or product.unsupported(spec, (hidden, 2 * inner), (inner, hidden))

    @cached_property
    def _product(self) -> GroupedProduct:
        product = product_for(self.spec.projection, self.spec.dtype, self.spec.group_size)
        assert product is not None
        return product

    def prepare(self, *unpacked: Tensor) -> Packed:
        return self._product.prepare(*unpacked)

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Packed,
        down: Packed,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        if not len(x) or not self.spec.held:
            return torch.zeros_like(x)
        is_static = self._product.contract is ops.StaticW8A8Linear
        is_dynamic = self._product.takes_int8 and not is_static
        tokens = Sorted.by_expert(self.spec, x, weights, ids, rounded=is_dynamic)
        experts = tokens.experts() if is_static or down_bias is not None else None

        def product(rows: Tensor, steps: Tensor | None, packed: Packed, bias: Tensor | None) -> Tensor:
            if is_static and experts is not None:
                steps, zeros = (values.index_select(0, experts) for values in packed[-2:])
                rows = torch_npu.npu_quantize(rows, steps, zeros, torch.qint8, axis=0, div_mode=True)
            return with_bias(self._product(rows, steps, tokens.counts, packed), bias, experts)

        both = product(tokens.rows, tokens.steps, gate_up, gate_up_bias)
        inner, steps = self._gated_and_rounded(both) if is_dynamic else (gated(self.spec, both), None)
        return tokens.summed(product(inner, steps, down, down_bias))

    def of_groups(self, rows: Tensor, counts: Tensor, gate_up: Packed, down: Packed) -> Tensor:
        product = self._product
        if product.contract is ops.StaticW8A8Linear:
            # Each row needs the step of its expert.
            return self(rows, *Dispatched(rows, counts=counts).routing_for(self.spec.held), gate_up, down)
        if not product.takes_int8:
            return product(gated(self.spec, product(rows, None, counts, gate_up)), None, counts, down)
        rounded, steps = torch_npu.npu_dynamic_quant(rows)
        return product(*self._gated_and_rounded(product(rounded, steps, counts, gate_up)), counts, down)

    def _gated_and_rounded(self, both: Tensor) -> tuple[Tensor, Tensor]:
        is_plain = self.spec.activation == "silu" and not isinstance(self.spec, ops.ClampedExpertsSpec)
        rounded: tuple[Tensor, Tensor] = (
            torch_npu.npu_dequant_swiglu_quant(both, activate_left=True, quant_mode=_DYNAMIC)
            if is_plain
            else torch_npu.npu_dynamic_quant(gated(self.spec, both))
        )
        return rounded


class NpuQuantisedExperts(_OnNpu[QuantisedExpertsSpec], ops.QuantisedExperts):
    pass


class NpuQuantisedClampedExperts(_OnNpu[QuantisedClampedExpertsSpec], ops.QuantisedClampedExperts):
    pass
