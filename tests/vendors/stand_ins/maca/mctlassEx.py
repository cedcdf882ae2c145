"""Stands in for mctlassEx, as MetaX's own vLLM plugin calls it."""

import torch

from tests.vendors.stand_ins.checks import HALF, expect, unused
from tests.vendors.stand_ins.runtime import kernel


class ScaledGEMM:
    @kernel
    def __call__(self, sizes, a, b, out, scale_a, scale_b, bias, *, azp_adj, azp):
        unused(azp=azp)
        rows, outputs, inputs = sizes
        assert inputs % 16 == outputs % 16 == 0
        expect(a, [rows, inputs], torch.int8)
        expect(b.t(), [outputs, inputs], torch.int8)  # b is column-major
        expect(out, [rows, outputs], HALF)
        expect(scale_a, [rows, 1] if azp_adj is None else [1], torch.float32)
        if azp_adj is not None:
            expect(azp_adj, [1, outputs], torch.int32)
        expect(scale_b, [1, outputs], torch.float32)
        if bias is not None:
            expect(bias, [1, outputs], out.dtype)
        product = a.float() @ b.float() - (0 if azp_adj is None else azp_adj)
        out.copy_(product * scale_a * scale_b + (0 if bias is None else bias))
