import torch

from tests.vendors.stand_ins.arithmetic import quantise_rows
from tests.vendors.stand_ins.checks import FLOATS, HALF, expect, unused
from tests.vendors.stand_ins.releases import gained, is_before
from tests.vendors.stand_ins.runtime import kernel


@kernel
def scaled_quantize(x, *, quant_type, quant_mode):
    expect(x, [None, None], FLOATS)
    assert (quant_type, quant_mode) == (torch.int8, "dynamic_per_token")
    return quantise_rows(x)


@kernel
def per_token_smooth_quantize(x, smooth):
    expect(smooth, expect(x, [None, None], FLOATS)[1:], torch.float32)
    return quantise_rows(x * smooth)


def _int8_product(a, b, a_scale, b_scale):
    rows, inputs = expect(a, [None, None], torch.int8)
    outputs, _ = expect(b, [None, inputs], torch.int8)
    expect(a_scale, [rows], torch.float32)
    expect(b_scale, [outputs], torch.float32)
    return a.float() @ b.float().t() * a_scale[:, None] * b_scale


def _int4_product(a, b, b_scale):
    """Signed values, the even input in the low half of each byte."""
    _, inputs = expect(a, [None, None], HALF)
    outputs, _ = expect(b, [None, inputs // 2], torch.int8)
    _, groups = expect(b_scale, [outputs, None], a.dtype)
    assert inputs / groups in (64, 128, 256, 512)
    levels = torch.stack(((b << 4) >> 4, b >> 4), -1).view(outputs, groups, -1)
    return a.float() @ (levels * b_scale[..., None].float()).flatten(1).t()


def _finish(product, dtype, bias):
    assert dtype in HALF
    if bias is not None:
        expect(bias, product.shape[1:], dtype)
    return (product if bias is None else product + bias).to(dtype)


@gained("torch_mlu_ops", "1.12.1", "a_quant_bit_size")
@kernel
def scaled_matmul(a, b, a_scale, b_scale, output_dtype, bias=None, *, quant_bit_size=8, a_quant_bit_size=-1):
    if not is_before("torch_mlu_ops", "1.12.1"):
        assert a_quant_bit_size == (8 if a.dtype == torch.int8 else -1), "-1 stands for 16-bit inputs"
    if quant_bit_size == 4:
        unused(a_scale=a_scale)
        return _finish(_int4_product(a, b, b_scale), output_dtype, bias)
    return _finish(_int8_product(a, b, a_scale, b_scale), output_dtype, bias)


@kernel
def smooth_quant_matmul(a, a_scale, b, b_scale, dtype, bias=None):
    return _finish(_int8_product(a, b, a_scale, b_scale), dtype, bias)
