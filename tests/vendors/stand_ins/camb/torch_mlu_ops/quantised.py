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


def _levels(b, inputs):
    """Signed values. Of 4 bits, the even input is in the low half of each byte."""
    return b if b.shape[-1] == inputs else torch.stack(((b << 4) >> 4, b >> 4), -1).flatten(-2)


def _weight_only_product(a, b, b_scale, bits):
    _, inputs = expect(a, [None, None], HALF)
    outputs, _ = expect(b, [None, inputs * bits // 8], torch.int8)
    if b_scale.dim() == 1:
        expect(b_scale, [outputs], torch.float32)
    else:
        assert inputs / expect(b_scale, [outputs, None], (a.dtype, torch.float32))[1] in (64, 128, 256, 512)
    scales = b_scale.view(outputs, -1, 1).float()
    return a.float() @ (_levels(b, inputs).view(*scales.shape[:2], -1) * scales).flatten(1).t()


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
    if a.is_floating_point():
        unused(a_scale=a_scale)
        return _finish(_weight_only_product(a, b, b_scale, quant_bit_size), output_dtype, bias)
    assert quant_bit_size == 8
    return _finish(_int8_product(a, b, a_scale, b_scale), output_dtype, bias)


@kernel
def smooth_quant_matmul(a, a_scale, b, b_scale, dtype, bias=None):
    return _finish(_int8_product(a, b, a_scale, b_scale), dtype, bias)


@kernel
def smooth_quant_group_gemm(a, b, m_list, expand_idx, c, alpha, beta, a_scale, b_scale, dtype, max_m):
    unused(expand_idx=expand_idx, c=c, alpha=alpha, beta=beta)
    pairs, inputs = expect(a, [None, None], torch.int8)
    experts, outputs, _ = expect(b, [None] * 3, torch.int8)
    expect(m_list, [experts], torch.int32)
    expect(b_scale, [experts, outputs], torch.float32)
    assert m_list.max() <= max_m and m_list.sum() <= pairs
    result, start = torch.full((pairs, outputs), torch.nan), 0
    for matrix, scale, count in zip(_levels(b, inputs), b_scale, m_list.tolist(), strict=True):
        rows = slice(start, start := start + count)
        result[rows] = _int8_product(a[rows], matrix, a_scale[rows], scale)
    return _finish(result, dtype, None)
