"""Two kernels. torch's own fused functions play the part of the vendor's library."""

from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import contracts


class RmsNorm(contracts.RmsNorm):
    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, [self.spec.size], weight, self.spec.eps)


class GatedActivation(contracts.GatedActivation):
    @classmethod
    def unsupported(cls, spec: contracts.ActivationSpec) -> str | None:
        return None if spec.activation == "silu" else "Acme has only SiLU"

    def __call__(self, x: Tensor) -> Tensor:
        gates, values = x.chunk(2, -1)
        return functional.silu(gates) * values
