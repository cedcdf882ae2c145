"""Quantised experts: sorting the tokens, two grouped products, and putting the tokens back."""

from __future__ import annotations

from functools import cached_property

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.contracts import Packed, QuantisedExperts, QuantisedExpertsSpec, StaticW8A8Linear
from dlpatch.vendors.ascend.installation import chip
from dlpatch.vendors.ascend.kernels.moe import Sorted, gated, unsupported_experts
from dlpatch.vendors.ascend.kernels.quantised.grouped import GroupedProduct, product_for

__all__ = ["NpuQuantisedExperts"]

_DYNAMIC = 1


class NpuQuantisedExperts(QuantisedExperts):
    @classmethod
    def unsupported(cls, spec: QuantisedExpertsSpec) -> str | None:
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

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Packed, down: Packed) -> Tensor:
        if not len(x) or not self.spec.held:
            return torch.zeros_like(x)
        is_static = self._product.contract is StaticW8A8Linear
        is_dynamic = self._product.takes_int8 and not is_static
        tokens = Sorted.by_expert(self.spec, x, weights, ids, rounded=is_dynamic)
        if is_static:
            return tokens.summed(self._in_fixed_steps(tokens, gate_up, down))
        both = self._product(tokens.rows, tokens.steps, tokens.counts, gate_up)
        inner, steps = self._gated_and_rounded(both) if is_dynamic else (gated(self.spec, both), None)
        return tokens.summed(self._product(inner, steps, tokens.counts, down))

    def _gated_and_rounded(self, both: Tensor) -> tuple[Tensor, Tensor]:
        rounded: tuple[Tensor, Tensor] = (
            torch_npu.npu_dequant_swiglu_quant(both, activate_left=True, quant_mode=_DYNAMIC)
            if self.spec.activation == "silu"
            else torch_npu.npu_dynamic_quant(gated(self.spec, both))
        )
        return rounded

    def _in_fixed_steps(self, tokens: Sorted, gate_up: Packed, down: Packed) -> Tensor:
        # Integers would be sorted on the AI CPU.
        experts = tokens.ids.flatten().float().sort().values.int()

        def product(rows: Tensor, packed: Packed) -> Tensor:
            steps, zeros = (values.index_select(0, experts) for values in packed[-2:])
            rounded = torch_npu.npu_quantize(rows, steps, zeros, torch.qint8, axis=0, div_mode=True)
            return self._product(rounded, steps, tokens.counts, packed)

        return product(gated(self.spec, product(tokens.rows, gate_up)), down)
