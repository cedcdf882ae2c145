"""The gated RMS norm that follows a recurrent op."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec

__all__ = ["GatedNormSpec", "GatedRmsNorm"]


@dataclass(frozen=True, kw_only=True)
class GatedNormSpec(Spec):
    size: int
    eps: float
    #: Each of this many equal parts of a row is normalised by itself.
    groups: int = 1
    activation: Literal["silu", "sigmoid"] = "silu"
    #: The gate multiplies the input, as in Mamba2. Otherwise it multiplies the result.
    gate_first: bool = False


class GatedRmsNorm(Op[GatedNormSpec]):
    """Normalises x [..., size], scales it by weight [size], and multiplies by the activation of the gate.

    gate has the shape of x. weight is in float32 or the spec's dtype.
    """

    name = "gated_rms_norm"

    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        spec = self.spec
        share = functional.silu(gate.float()) if spec.activation == "silu" else gate.float().sigmoid()
        groups = (x * share if spec.gate_first else x.float()).unflatten(-1, (spec.groups, -1))
        normalised: Tensor = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + spec.eps)
        result = normalised.flatten(-2) * weight
        return (result if spec.gate_first else result * share).to(x.dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = GatedNormSpec(dtype=make.dtype, size=128, eps=1e-5)
        specs = [
            plain,
            replace(plain, size=67, activation="sigmoid"),
            replace(plain, size=480, groups=3, gate_first=True),
        ]
        # The small values let eps count, and the large ones overflow a sum of squares in float16.
        for spec, (rows, scale) in product(
            specs, [((16, 4), 1.0), ((1,), 0.002), ((3,), 300.0), ((0, 4), 1.0)]
        ):
            dtype = torch.float32 if rows == (3,) else make.dtype
            yield spec, cls._arguments(make, spec, rows, scale, dtype), f"{list(rows)} rows"

    @classmethod
    def trial(cls, make: Inputs, spec: GatedNormSpec) -> Cases:
        yield spec, cls._arguments(make, spec, (TRIAL_TOKENS,), 3.0, make.dtype), f"{TRIAL_TOKENS} rows"

    @staticmethod
    def _arguments(
        make: Inputs, spec: GatedNormSpec, rows: tuple[int, ...], scale: float, dtype: torch.dtype
    ) -> dict[str, Any]:
        return {
            "x": make.normal(*rows, spec.size, scale=scale),
            "gate": make.normal(*rows, spec.size + 16, scale=2)[..., 16:],
            "weight": make.normal(spec.size, dtype=dtype),
        }
