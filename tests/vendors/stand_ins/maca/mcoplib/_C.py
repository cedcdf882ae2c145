from functools import partial

import torch
from torch.nn import functional

from mcoplib import op
from tests.vendors.stand_ins import arithmetic
from tests.vendors.stand_ins.checks import FLOATS, HALF, expect, unused, within
from tests.vendors.stand_ins.releases import is_before

AWQ_NIBBLE_OF_COLUMN = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


@op("_C", "rms_norm(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()")
def rms_norm(result, x, weight, epsilon):
    assert 2 <= x.dim() <= 4
    expect(result, x.shape, FLOATS)
    expect(x, x.shape, result.dtype, "rows")
    expect(weight, x.shape[-1:], x.dtype)
    result.copy_(arithmetic.rms_norm(x, weight, epsilon))


@op("_C", "fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()")
def fused_add_rms_norm(x, residual, weight, epsilon):
    expect(residual, expect(x, [None, None], FLOATS, "rows"), x.dtype)
    expect(weight, x.shape[-1:], x.dtype)
    assert x.data_ptr() != residual.data_ptr()
    x.copy_(arithmetic.rms_norm(residual.add_(x), weight, epsilon))


def activate_and_multiply(activation, result, x):
    expect(x, x.shape, FLOATS)
    expect(result, [*x.shape[:-1], x.shape[-1] // 2], x.dtype)
    result.copy_(arithmetic.gated(x, activation))


def register_activation(name, activation):
    @op("_C", f"{name}_and_mul(Tensor! result, Tensor input) -> ()")
    def and_mul(result, x):
        activate_and_multiply(activation, result, x)


register_activation("silu", functional.silu)
register_activation("gelu", functional.gelu)
register_activation("gelu_tanh", partial(functional.gelu, approximate="tanh"))


@op(
    "_C",
    "rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox) -> ()",
)
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    (tokens,) = expect(positions, [None], torch.int64)
    rows, rotary_dim = expect(cos_sin_cache, [None, None], query.dtype)
    assert query.shape[1] % key.shape[1] == 0 and rotary_dim <= head_size
    rotation = torch.complex(*cos_sin_cache[within(positions, rows), None].float().chunk(2, -1))
    for x in (query, key):
        expect(x, [tokens, None], cos_sin_cache.dtype, "rows")
        values = x.view(tokens, -1, head_size)[..., :rotary_dim]
        real, imaginary = values.chunk(2, -1) if is_neox else (values[..., 0::2], values[..., 1::2])
        rotated = torch.complex(real.float(), imaginary.float()) * rotation
        real.copy_(rotated.real)
        imaginary.copy_(rotated.imag)


@op(
    "_C_cache_ops",
    "reshape_and_cache_flash(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, "
    "Tensor slot_mapping, str kv_cache_dtype, Tensor k_scale, Tensor v_scale) -> ()",
)
def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, *scales):
    assert kv_cache_dtype == "auto" and all(scale.dtype == torch.float32 for scale in scales)
    blocks, block_size, heads, dim = expect(key_cache, [None] * 4, FLOATS)
    expect(slot_mapping, [len(key)], torch.int64)
    for rows, cache in ((key, key_cache), (value, value_cache)):
        expect(cache, key_cache.shape, key.dtype)
        expect(rows, [len(key), heads, dim], key.dtype, "rows")
        assert rows[0].is_contiguous(), "only the stride between tokens is read"
        cache.view(-1, heads, dim)[within(slot_mapping, blocks * block_size)] = rows


@op("_C", "dynamic_scaled_int8_quant(Tensor! result, Tensor input, Tensor! scale, Tensor!? azp) -> ()")
def dynamic_scaled_int8_quant(result, x, scale, azp):
    unused(azp=azp)
    expect(result, expect(x, [None, None], FLOATS), torch.int8)
    expect(scale, [len(x), 1], torch.float32)
    result[:], scale[:, 0] = arithmetic.quantise_rows(x)


@op("_C", "static_scaled_int8_quant(Tensor! result, Tensor input, Tensor scale, Tensor? azp) -> ()")
def static_scaled_int8_quant(result, x, scale, azp):
    expect(result, expect(x, [None, None], FLOATS), torch.int8)
    expect(scale, [1], torch.float32)
    expect(azp, [1], torch.int32)
    result.copy_(((x.float() * (1 / scale)).round() + azp).clamp(-128, 127))


def scaled_mm(out, a, b, a_scales, b_scales, bias, surplus=0):
    rows, inputs = expect(a, [None, None], torch.int8)
    outputs, _ = expect(b.t(), [None, inputs], torch.int8)  # b is column-major
    assert inputs % 16 == outputs % 16 == 0
    expect(out, [rows, outputs], HALF)
    expect(b_scales, [outputs], torch.float32)
    if bias is not None:
        expect(bias, [outputs], out.dtype)
    out.copy_((a.float() @ b.float() - surplus) * a_scales * b_scales + (0 if bias is None else bias))


if is_before("mcoplib", "0.4.13"):
    OPERANDS = "Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales"

    @op("_C", f"cutlass_scaled_mm({OPERANDS}, Tensor? bias) -> ()")
    def cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias):
        expect(a_scales, [len(a), 1], torch.float32)
        scaled_mm(out, a, b, a_scales, b_scales, bias)

    @op("_C", f"cutlass_scaled_mm_azp({OPERANDS}, Tensor azp_adj, Tensor? azp, Tensor? bias) -> ()")
    def cutlass_scaled_mm_azp(out, a, b, a_scales, b_scales, azp_adj, azp, bias):
        unused(azp=azp)
        expect(a_scales, [1], torch.float32)
        expect(azp_adj, [1, len(b_scales)], torch.int32)
        scaled_mm(out, a, b, a_scales, b_scales, bias, azp_adj)


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4)) & 15


@op("_C", "awq_to_gptq_4bit(Tensor qweight) -> Tensor")
def awq_to_gptq_4bit(qweight):
    expect(qweight, [None, None], torch.int32)
    levels = nibbles(qweight)[..., AWQ_NIBBLE_OF_COLUMN].flatten(1).t()
    return (levels.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int().contiguous()


@op(
    "_C",
    "awq_gemm(Tensor _in_feats, Tensor _kernel, Tensor _scaling_factors, Tensor _zeros, "
    "SymInt split_k_iters, Tensor _temp_space, bool dtype_bf16) -> Tensor",
)
def awq_gemm(x, weight, scales, zeros, split_k_iters, sums, in_bfloat16):
    rows, inputs = expect(x, [None, None], torch.bfloat16 if in_bfloat16 else torch.float16)
    outputs, _ = expect(weight, [None, inputs // 8], torch.int32)
    groups, _ = expect(scales, [None, outputs], x.dtype)
    assert outputs % 16 == 0 and inputs // groups % 32 == 0
    expect(zeros, [groups, outputs // 8], torch.int32)
    expect(sums, [rows, outputs] if in_bfloat16 else [None], torch.float32)
    assert not sums.any(), "the sums must start from zero"
    sums.fill_(torch.nan)
    levels = nibbles(weight).flatten(1).t().unflatten(0, (groups, -1))
    zero_points = nibbles(zeros)[..., AWQ_NIBBLE_OF_COLUMN].flatten(1)
    return (x.float() @ ((levels - zero_points[:, None]) * scales[:, None].float()).flatten(0, 1)).to(x.dtype)


@op(
    "_C",
    "gptq_gemm(Tensor a, Tensor b_q_weight, Tensor b_gptq_qzeros, Tensor b_gptq_scales, Tensor b_g_idx, "
    "bool use_exllama, int bit, int group_size, Tensor perm_space, Tensor temp_space, bool dtype_bf16) "
    "-> Tensor",
)
def gptq_gemm(x, weight, zeros, scales, order, use_exllama, bit, group_size, perm_space, sums, in_bfloat16):
    """In these groups it reads no zero points, and takes them to be 128."""
    assert bit == 8 and group_size in (64, 128) and not order.data_ptr(), "there is no model of the others"
    rows, inputs = expect(x, [None, None], torch.bfloat16 if in_bfloat16 else torch.float16)
    _, outputs = expect(weight, [inputs // 4, None], torch.int32)
    groups, _ = expect(scales, [inputs // group_size, outputs], x.dtype)
    expect(zeros, [groups, outputs // 4], torch.int32)
    expect(sums, [rows, outputs] if in_bfloat16 else [None], torch.float32)
    assert outputs % 16 == 0 and not sums.any()
    levels = (weight[:, None] >> torch.arange(0, 32, 8)[:, None]) & 255
    levels = levels.view(groups, group_size, outputs) - 128
    return (x.float() @ (levels * scales[:, None].float()).flatten(0, 1)).to(x.dtype)
