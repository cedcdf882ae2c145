"""Like the Triton kernel, this knows its tensors only by address, and by the sizes and strides it is told."""

from types import SimpleNamespace

import torch

from tests.vendors.stand_ins.checks import HALF, expect
from tests.vendors.stand_ins.runtime import kernel

tl = SimpleNamespace(float16="tl.float16", bfloat16="tl.bfloat16")

SHARED = """
    grid a_ptr b_ptr c_ptr b_scale_ptr topk_weights_ptr sorted_token_ids_ptr expert_ids_ptr
    num_tokens_post_padded_ptr N K EM num_valid_tokens stride_am stride_ak stride_be stride_bk stride_bn
    stride_cm stride_cn stride_bse stride_bsk stride_bsn top_k MUL_ROUTED_WEIGHT compute_type BLOCK_SIZE_M
    BLOCK_SIZE_N BLOCK_SIZE_K GROUP_SIZE_M SPLIT_K
"""
NEEDED_BUT_NOT_MODELLED = """
    b_bias_ptr stride_ask stride_bbe stride_bbn group_n group_k naive_block_assignment use_fp8_w8a8
    use_int8_w8a16 HAS_BIAS
"""


def _checked(arguments, own, *more_axes):
    assert arguments.keys() - {"num_warps", "num_stages"} == {*SHARED.split(), *own.split()}
    given = SimpleNamespace(**arguments)
    for tile in (given.BLOCK_SIZE_M, given.BLOCK_SIZE_N, given.BLOCK_SIZE_K):
        assert tile >= 16 and tile.bit_count() == 1, "tl.dot takes powers of two from 16"
    blocks = -(-given.EM // given.BLOCK_SIZE_M)
    assert given.SPLIT_K == 1
    assert tuple(given.grid) == (blocks * -(-given.N // given.BLOCK_SIZE_N), *more_axes)
    assert given.c_ptr.dtype in HALF and given.compute_type == str(given.c_ptr.dtype).replace("torch", "tl")
    expect(given.sorted_token_ids_ptr, [given.EM], torch.int32)
    expect(given.expert_ids_ptr, [blocks], torch.int32)
    return given


def _read(given, pointer, name, rows, columns):
    """Returns [experts, rows, columns] by the strides `name` + e, k and n."""
    strides = [getattr(given, f"stride_{name}{axis}") for axis in "ekn"]
    return pointer.as_strided((len(given.b_ptr), rows, columns), strides)


def _multiply(given, b, row_scales=1):
    size, pairs = given.BLOCK_SIZE_M, given.num_valid_tokens
    a = given.a_ptr.as_strided((pairs // given.top_k, given.K), (given.stride_am, given.stride_ak))
    a = a.float() * row_scales
    c = given.c_ptr.as_strided((pairs, given.N), (given.stride_cm, given.stride_cn))
    c.fill_(torch.nan)
    for block in range(int(given.num_tokens_post_padded_ptr) // size):
        rows = given.sorted_token_ids_ptr[block * size :][:size].long()
        rows, expert = rows[rows < pairs], int(given.expert_ids_ptr[block])
        assert -1 <= expert < len(b)
        product = a[rows // given.top_k] @ b[expert].float() * (expert != -1)
        if given.MUL_ROUTED_WEIGHT:
            product *= given.topk_weights_ptr.as_strided((pairs,), (1,))[rows, None]
        c[rows] = product.to(c.dtype)


@kernel
def fused_moe_triton_kernel(**arguments):
    assert not any([arguments.pop(name) for name in NEEDED_BUT_NOT_MODELLED.split()])  # noqa: C419
    given = _checked(
        arguments, "E a_scale_ptr stride_asm use_int8_w8a8 per_channel_quant FAST_F32_TO_BF16", 1
    )
    assert len(given.b_ptr) == given.E and given.use_int8_w8a8 == given.per_channel_quant
    assert (
        given.a_ptr.dtype == given.b_ptr.dtype == (torch.int8 if given.use_int8_w8a8 else given.c_ptr.dtype)
    )
    b = _read(given, given.b_ptr, "b", given.K, given.N)
    if not given.use_int8_w8a8:
        return _multiply(given, b)
    steps = given.a_scale_ptr.as_strided((given.num_valid_tokens // given.top_k, 1), (given.stride_asm, 1))
    return _multiply(given, b * _read(given, given.b_scale_ptr, "bs", 1, given.N), steps)


def _halves(values, axis):
    return torch.stack((values & 15, values >> 4), axis + 1).flatten(axis, axis + 1)


@kernel
def fused_moe_triton_kernel_gptq_awq(**arguments):
    own = "b_zp_ptr stride_bze stride_bzk stride_bzn has_zp group_size block_k_diviable"
    given = _checked(arguments, f"{own} use_int4_w4a16 use_int8_w8a16")
    assert given.a_ptr.dtype == given.c_ptr.dtype and given.b_ptr.dtype == torch.uint8
    assert given.use_int4_w4a16 != given.use_int8_w8a16
    assert given.K % given.BLOCK_SIZE_K == 0, "the weights are loaded without a mask"
    groups, in_a_byte = given.K // given.group_size, 2 if given.use_int4_w4a16 else 1
    b = _read(given, given.b_ptr, "b", given.K // in_a_byte, given.N)
    zeros = 8 if given.use_int4_w4a16 else 128
    if given.has_zp:
        zeros = _read(given, given.b_zp_ptr, "bz", groups, given.N // in_a_byte)
        zeros = (_halves(zeros, 2) if given.use_int4_w4a16 else zeros)[:, :, None]
    b = (_halves(b, 1) if given.use_int4_w4a16 else b).unflatten(1, (groups, -1)).float() - zeros
    b = b * _read(given, given.b_scale_ptr, "bs", groups, given.N)[:, :, None]
    _multiply(given, b.flatten(1, 2).to(given.c_ptr.dtype))
