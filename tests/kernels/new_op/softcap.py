"""An op in one file. test_new_op.py makes this folder a part of `dlpatch.kernels.ops`."""

from dataclasses import dataclass

from dlpatch.kernels.op import Op, Spec


@dataclass(frozen=True, kw_only=True)
class SoftCapSpec(Spec):
    cap: float


class SoftCap(Op[SoftCapSpec]):
    name = "soft_cap"

    def __call__(self, x):
        return (x / self.spec.cap).tanh() * self.spec.cap

    @classmethod
    def tolerance(cls, dtype):
        return 0.01

    @classmethod
    def cases(cls, make):
        for cap in (0.5, 1000.0):
            yield SoftCapSpec(dtype=make.dtype, cap=cap), {"x": make.normal(3, 8)}, f"cap {cap}"
