"""A short convolution along the sequence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.recurrent.rows import RecurrentSpec, run_rows, stateful_steps, stateful_trial
from dlpatch.kernels.state import RecurrentState

__all__ = ["CausalConv1d", "ConvSpec"]

_TOKENS_PER_CHUNK = 512


@dataclass(frozen=True, kw_only=True)
class ConvSpec(RecurrentSpec):
    channels: int
    #: Tokens that an output sees, its own included. At least two.
    width: int
    #: SiLU follows the bias.
    silu: bool = True

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.width - 1, self.channels


class CausalConv1d(Op[ConvSpec]):
    """Convolves each channel of x [tokens, channels] with its own past. Returns the same shape.

    weight is [channels, width], and its last column meets the newest token. bias is [channels], or None. Both
    are in float32 or the spec's dtype. state is [slots, width - 1, channels] in the spec's dtype, and holds
    the last inputs, the oldest first.
    """

    name = "causal_conv1d"
    caches = ("state",)
    state_kind = RecurrentState()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: Batch) -> Tensor:
        def advance(past: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
            inputs, count = torch.cat((past, new), 1), new.shape[1]
            if count == 1:
                total = (inputs * weight.T).sum(1, keepdim=True)
            else:
                taps = [inputs[:, tap : tap + count] * weight[:, tap] for tap in range(self.spec.width)]
                total = sum(taps[1:], taps[0])
            total = total if bias is None else total + bias
            return inputs[:, count:], functional.silu(total) if self.spec.silu else total

        return run_rows(advance, [x], x.new_empty(x.shape), state, batch, self.spec.chain, _TOKENS_PER_CHUNK)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = ConvSpec(dtype=make.dtype, channels=256, width=4)
        specs = [plain, replace(plain, channels=37, width=3, silu=False), replace(plain, chain=4)]
        for variant, spec in enumerate(specs):
            for batch, slots, label in stateful_steps(make, spec, variant):
                dtype = torch.float32 if variant == 1 else make.dtype
                yield spec, cls._arguments(make, spec, batch, slots, dtype, has_bias=variant > 0), label

    @classmethod
    def trial(cls, make: Inputs, spec: ConvSpec) -> Cases:
        for batch, slots, label in stateful_trial(make, spec):
            yield spec, cls._arguments(make, spec, batch, slots, make.dtype, has_bias=True), label

    @staticmethod
    def _arguments(
        make: Inputs, spec: ConvSpec, batch: Batch, slots: int, dtype: torch.dtype, has_bias: bool
    ) -> dict[str, Any]:
        return {
            "x": make.normal(len(batch.slots), spec.channels + 16)[:, : spec.channels],
            "weight": make.normal(spec.channels, spec.width, scale=0.5, dtype=dtype),
            "bias": make.normal(spec.channels, dtype=dtype) if has_bias else None,
            "state": make.normal(slots, *spec.state_shape),
            "batch": batch,
        }
