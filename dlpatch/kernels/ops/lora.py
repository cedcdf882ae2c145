"""Low-rank adapters (LoRA), of which each token uses one or none."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["Lora", "LoraSpec", "for_each_adapter"]


@dataclass(frozen=True, kw_only=True)
class LoraSpec(Spec):
    #: How many adapters are loaded at once.
    slots: int
    #: An adapter of a lower rank is filled with zeros.
    rank: int
    in_features: int
    out_features: int


def for_each_adapter(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    """Multiplies each row of x by its adapter's weights [slots, out, in], in float32.

    Each slot computes every row, so nothing waits for the device, and no slot's values reach another's rows.
    """
    x = x.float()
    result = x.new_zeros(len(x), weights.shape[1])
    for slot, weight in enumerate(weights):
        result = torch.where((adapters == slot)[:, None], functional.linear(x, weight.float()), result)
    return result


class Lora(Op[LoraSpec]):
    """Returns what adapters add to a linear layer's result: `x @ down[i].T @ up[i].T` for a token of slot i.

    x is [tokens, in], down [slots, rank, in], and up [slots, out, rank], which includes the adapter's scale.
    adapters is int64 [tokens], on the device. A token whose value names no slot gets zeros.
    """

    name = "lora"

    def __call__(self, x: Tensor, down: Tensor, up: Tensor, adapters: Tensor) -> Tensor:
        return for_each_adapter(for_each_adapter(x, down, adapters), up, adapters).to(x.dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for tokens, slots, rank, inputs, outputs in [
            (16, 4, 16, 896, 1152),
            (1, 1, 8, 64, 72),
            (37, 3, 64, 136, 8),
            (0, 2, 8, 64, 64),
        ]:
            spec = LoraSpec(
                dtype=make.dtype, slots=slots, rank=rank, in_features=inputs, out_features=outputs
            )
            arguments = {
                "x": make.normal(tokens, inputs),
                "down": make.normal(slots, rank, inputs, scale=inputs**-0.5),
                "up": make.normal(slots, outputs, rank, scale=rank**-0.5),
                "adapters": make.integers(-1 if tokens > 1 else 0, slots - 1, tokens, dtype=torch.long),
            }
            yield spec, arguments, f"{tokens} tokens, {slots} slots"

    @classmethod
    def trial(cls, make: Inputs, spec: LoraSpec) -> Cases:
        rank, widths = spec.rank, (spec.in_features, spec.out_features)
        for slots, size in make.affordable((spec.slots, rank * sum(widths)), (1, rank * 256)):
            inputs, outputs = widths if size == rank * sum(widths) else (size // rank // 2,) * 2
            arguments = {
                "x": make.normal(TRIAL_TOKENS, inputs),
                "down": make.weights(slots, rank, inputs),
                "up": make.weights(slots, outputs, rank),
                "adapters": torch.arange(TRIAL_TOKENS) % (slots + 1) - 1,
            }
            tried = replace(spec, slots=slots, in_features=inputs, out_features=outputs)
            yield tried, arguments, f"{slots} slots of {outputs} by {inputs}"
