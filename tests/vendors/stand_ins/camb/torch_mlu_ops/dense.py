import torch
from torch.nn import functional

from tests.vendors.stand_ins import arithmetic
from tests.vendors.stand_ins.checks import FLOATS, expect, unused
from tests.vendors.stand_ins.releases import gained
from tests.vendors.stand_ins.runtime import kernel


@kernel
def matmul(a, b, bias=None):
    _, inputs = expect(a, [None, None], FLOATS)
    outputs, _ = expect(b, [None, inputs], a.dtype)
    if bias is not None:
        expect(bias, [outputs], a.dtype)
    return (a.float() @ b.float().t() + (0 if bias is None else bias)).to(a.dtype)


@kernel
def fused_rms_norm(x, residual, gamma, beta, bias, eps, store_output_before_norm):
    unused(beta=beta, bias=bias)
    assert x.dim() in (2, 3)
    expect(x, x.shape, FLOATS, "rows")
    expect(gamma, x.shape[-1:], x.dtype)
    if residual is not None:
        expect(residual, x.shape, x.dtype, "rows")
    total = x.clone() if residual is None else x + residual
    normed = arithmetic.rms_norm(total, gamma, eps)
    return (normed, total) if store_output_before_norm else normed


def gate(x, act_mode, is_gated, gelu_approximate):
    assert is_gated and act_mode in ("silu", "gelu") and gelu_approximate in ("none", "tanh")
    if act_mode == "silu":
        return arithmetic.gated(x, functional.silu)
    return arithmetic.gated(x, lambda gates: functional.gelu(gates, approximate=gelu_approximate))


@gained("torch_mlu_ops", "1.12.1", "gelu_approximate")
@kernel
def active(x, act_mode, is_gated, *, gelu_approximate="none"):
    expect(x, x.shape, FLOATS)
    return gate(x, act_mode, is_gated, gelu_approximate)


@kernel
def apply_rotary(
    x, sin_cache, cos_cache, position_ids, cu_seqlens, interleaved, discrete, dynamic_ntk, max_seqlen
):
    unused(position_ids=position_ids, cu_seqlens=cu_seqlens)
    assert not discrete and not dynamic_ntk
    _, _, _, head_size = expect(x, [None, max_seqlen, None, None], FLOATS, "rows")
    rows, rotary_dim = expect(sin_cache, [None, None], x.dtype, "rows")
    expect(cos_cache, sin_cache.shape, x.dtype, "rows")
    assert rows >= max_seqlen and rotary_dim % 2 == 0 and 2 <= rotary_dim <= head_size <= 256
    values = x[..., :rotary_dim].float()
    if interleaved:
        partners = torch.stack((-values[..., 1::2], values[..., 0::2]), -1).flatten(-2)
    else:
        partners = torch.cat((-values[..., rotary_dim // 2 :], values[..., : rotary_dim // 2]), -1)
    x[..., :rotary_dim] = partners * sin_cache[:max_seqlen, None] + values * cos_cache[:max_seqlen, None]
    return x
