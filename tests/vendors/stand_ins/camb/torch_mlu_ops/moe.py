"""With a share of the experts, its rows come first in each matrix, and the rest are undefined."""

import torch
from torch.nn import functional

from tests.vendors.stand_ins import arithmetic
from tests.vendors.stand_ins.checks import FLOATS, expect, unused, within
from tests.vendors.stand_ins.releases import gained
from tests.vendors.stand_ins.runtime import kernel

from .dense import gate


def _choose(scores, topk, normalize, groups, top_groups, bias):
    _, experts = expect(scores, [None, None], torch.float32)
    if bias is not None:
        expect(bias, [experts], torch.float32)
    assert groups == -1 or (experts % groups == 0 and 0 < top_groups <= groups)
    return arithmetic.choose_experts(scores, topk, normalize, groups, top_groups, bias)


@gained("torch_mlu_ops", "1.12.1", "score_bias")
@kernel
def moe_softmax_topk(logits, topk, normalize=False, num_expert_group=-1, topk_group=0, *, score_bias=None):
    assert score_bias is None or num_expert_group <= 1, "it ranks a group by its best score, not its two best"
    expect(logits, [None, None], torch.float32)
    return _choose(logits.softmax(1), topk, normalize, num_expert_group, topk_group, score_bias)


@kernel
def moe_sigmoid_topk(logits, topk, normalize=False, num_expert_group=-1, topk_group=0, *, score_bias=None):
    expect(logits, [None, None], torch.float32)
    return _choose(logits.sigmoid(), topk, normalize, num_expert_group, topk_group, score_bias)


@kernel
def moe_gen_idx(expert_id, expert_num):
    _, topk = expect(expert_id, [None, None], torch.int32)
    chosen = within(expert_id, expert_num).flatten()
    order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=expert_num)
    return tuple(
        x.int() for x in (order // topk, order.argsort(), counts, functional.pad(counts.cumsum(0), (1, 0)))
    )


def _share(cusum_token_count, start_expert_id, expert_size):
    expect(cusum_token_count, [None], torch.int32)
    assert expert_size > 0
    return int(cusum_token_count[start_expert_id]), int(cusum_token_count[start_expert_id + expert_size])


@kernel
def moe_expand_input(x, gather_idx, cusum_token_count, start_expert_id, expert_size):
    _, width = expect(x, [None, None], FLOATS)
    (pairs,) = expect(gather_idx, [None], torch.int32)
    start, stop = _share(cusum_token_count, start_expert_id, expert_size)
    rows = x.new_full((pairs, width), torch.nan)
    rows[: stop - start] = x[within(gather_idx, len(x))[start:stop]]
    return rows


@kernel
def group_gemm(a, b, m_list, expand_idx, c, alpha, beta, max_in_group_list):
    unused(expand_idx=expand_idx, c=c, alpha=alpha, beta=beta)
    pairs, inputs = expect(a, [None, None], FLOATS, "rows")
    experts, outputs, _ = expect(b, [None, None, inputs], a.dtype)
    expect(m_list, [experts], torch.int32)
    assert m_list.max() <= max_in_group_list and m_list.sum() <= pairs
    result, start = a.new_full((pairs, outputs), torch.nan), 0
    for matrix, count in zip(b, m_list.tolist(), strict=True):
        result[start : start + count] = a[start : start + count].float() @ matrix.float().t()
        start += count
    return result


@gained("torch_mlu_ops", "1.12.1", "gelu_approximate")
@kernel
def moe_active(
    x,
    act_mode,
    is_gated,
    output,
    bias,
    cusum_token_count,
    start_expert_id,
    expert_size,
    *,
    gelu_approximate="none",
):
    unused(bias=bias)
    pairs, width = expect(x, [None, None], FLOATS)
    expect(output, [pairs, width // 2], x.dtype, "rows")
    _share(cusum_token_count, start_expert_id, expert_size)
    return output.copy_(gate(x, act_mode, is_gated, gelu_approximate))


@kernel
def moe_combine_result(
    x, reduce_weight, gather_ids, residual, cusum_token_count, start_expert_id, expert_size
):
    unused(residual=residual)
    tokens, topk = expect(reduce_weight, [None, None], torch.float32)
    expect(x, [tokens * topk, None], FLOATS)
    expect(gather_ids, [len(x)], torch.int32)
    start, stop = _share(cusum_token_count, start_expert_id, expert_size)
    rows = torch.zeros(x.shape)
    rows[start:stop] = x[: stop - start]
    return (
        (rows[within(gather_ids, len(x))].view(tokens, topk, -1) * reduce_weight[..., None])
        .sum(1)
        .to(x.dtype)
    )
