import torch

from mcoplib import op
from tests.vendors.stand_ins.arithmetic import choose_experts
from tests.vendors.stand_ins.checks import FLOATS, expect, unused, within
from tests.vendors.stand_ins.releases import is_before

IS_PADDING = "" if is_before("mcoplib", "0.4.13") else ", Tensor? is_padding"


@op(
    "_moe_C",
    "topk_softmax(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
    f"Tensor gating_output, bool renormalize, Tensor? bias{IS_PADDING}) -> ()",
)
def topk_softmax(weights, ids, rows, logits, renormalize, bias, is_padding=None):
    unused(bias=bias, is_padding=is_padding)
    tokens, _ = expect(logits, [None, None], FLOATS)
    shape = expect(weights, [tokens, None], torch.float32)
    expect(ids, shape, torch.int32)
    expect(rows, shape, torch.int32)
    weights[:], ids[:] = choose_experts(logits.float().softmax(1), shape[1], renormalize)


@op(
    "_moe_C",
    "grouped_topk(Tensor scores, int n_group, int topk_group, int topk, bool renormalize, "
    "float routed_scaling_factor, Tensor bias, int scoring_func) -> (Tensor, Tensor)",
)
def grouped_topk(scores, groups, top_groups, top_k, renormalize, scale, bias, scoring):
    _, experts = expect(scores, [None, None], FLOATS)
    expect(bias, [experts], FLOATS)
    assert experts % groups == 0 and groups <= 32 and top_k <= 32 and scoring in (0, 1)
    assert 0 < top_groups <= groups and 0 < top_k <= top_groups * experts // groups
    scores = scores.float().sigmoid() if scoring else scores.float()
    weights, ids = choose_experts(scores, top_k, renormalize, groups, top_groups, bias)
    return weights * scale, ids


@op(
    "_moe_C",
    "moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, Tensor! sorted_token_ids, "
    "Tensor! experts_ids, Tensor! num_tokens_post_pad, Tensor? maybe_expert_map) -> ()",
)
def moe_align_block_size(ids, experts, block_size, sorted_pairs, block_experts, used, expert_map):
    unused(expert_map=expert_map)
    expect(ids, [None, None], (torch.int32, torch.int64))
    (room,) = expect(sorted_pairs, [None], torch.int32)
    expect(block_experts, [-(-room // block_size)], torch.int32)
    expect(used, [1], torch.int32)
    assert room >= ids.numel() + experts * (block_size - 1) and experts <= 960
    chosen = within(ids, experts).flatten()
    sorted_pairs.fill_(ids.numel())
    block_experts.zero_()
    block = 0
    for expert in chosen.unique().tolist():
        for pairs in torch.where(chosen == expert)[0].split(block_size):
            sorted_pairs[block * block_size :][: len(pairs)] = pairs
            block_experts[block] = expert
            block += 1
    used.fill_(block * block_size)


@op("_moe_C", "moe_sum(Tensor input, Tensor! output) -> ()")
def moe_sum(x, output):
    tokens, _, width = expect(x, [None] * 3, FLOATS)
    expect(output, [tokens, width], x.dtype)
    output.copy_(x.float().sum(1))
