"""Like the Triton kernel, this knows its tensors only by address, and by the sizes and strides it is told."""

from types import SimpleNamespace

import torch

from tests.vendors.stand_ins.checks import HALF, expect
from tests.vendors.stand_ins.runtime import kernel

tl = SimpleNamespace(float16="tl.float16", bfloat16="tl.bfloat16")

NEEDED = """
    grid a_ptr b_ptr c_ptr topk_weights_ptr sorted_token_ids_ptr expert_ids_ptr num_tokens_post_padded_ptr
    E N K EM num_valid_tokens stride_am stride_ak stride_be stride_bk stride_bn stride_cm stride_cn top_k
    MUL_ROUTED_WEIGHT compute_type FAST_F32_TO_BF16 BLOCK_SIZE_M BLOCK_SIZE_N BLOCK_SIZE_K GROUP_SIZE_M
    SPLIT_K
"""
NEEDED_BUT_NOT_MODELLED = """
    b_bias_ptr a_scale_ptr b_scale_ptr stride_asm stride_ask stride_bse stride_bsk stride_bsn stride_bbe
    stride_bbn group_n group_k naive_block_assignment use_fp8_w8a8 use_int8_w8a8 use_int8_w8a16
    per_channel_quant HAS_BIAS
"""


@kernel
def fused_moe_triton_kernel(**arguments):
    assert not any([arguments.pop(name) for name in NEEDED_BUT_NOT_MODELLED.split()])  # noqa: C419
    assert arguments.keys() - {"num_warps", "num_stages"} == set(NEEDED.split())
    given = SimpleNamespace(**arguments)
    size, pairs = given.BLOCK_SIZE_M, given.num_valid_tokens
    for tile in (size, given.BLOCK_SIZE_N, given.BLOCK_SIZE_K):
        assert tile >= 16 and tile.bit_count() == 1, "tl.dot takes powers of two from 16"
    blocks = -(-given.EM // size)
    assert given.SPLIT_K == 1 and tuple(given.grid) == (blocks * -(-given.N // given.BLOCK_SIZE_N), 1)
    assert given.a_ptr.dtype == given.b_ptr.dtype == given.c_ptr.dtype in HALF
    assert given.compute_type == str(given.a_ptr.dtype).replace("torch", "tl")
    expect(given.sorted_token_ids_ptr, [given.EM], torch.int32)
    expect(given.expert_ids_ptr, [blocks], torch.int32)

    a = given.a_ptr.as_strided((pairs // given.top_k, given.K), (given.stride_am, given.stride_ak))
    b = given.b_ptr.as_strided(
        (given.E, given.K, given.N), (given.stride_be, given.stride_bk, given.stride_bn)
    )
    c = given.c_ptr.as_strided((pairs, given.N), (given.stride_cm, given.stride_cn))
    c.fill_(torch.nan)
    for block in range(int(given.num_tokens_post_padded_ptr) // size):
        rows = given.sorted_token_ids_ptr[block * size :][:size].long()
        rows, expert = rows[rows < pairs], int(given.expert_ids_ptr[block])
        assert -1 <= expert < given.E
        product = a[rows // given.top_k].float() @ b[expert].float() * (expert != -1)
        if given.MUL_ROUTED_WEIGHT:
            product *= given.topk_weights_ptr.as_strided((pairs,), (1,))[rows, None]
        c[rows] = product.to(c.dtype)
