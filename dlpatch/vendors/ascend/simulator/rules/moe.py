"""The rules of gating, of sorting tokens by expert, and of putting tokens back."""

from __future__ import annotations

import torch

from dlpatch.vendors.ascend.simulator.rules.operands import (
    FLOATS,
    has_one_dtype,
    ops_transformer,
    require_floats,
)
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules, Source

_SOFTMAX = "moe/moe_gating_top_k_softmax/op_host/moe_gating_top_k_softmax"
SOFTMAX_GATING = OpRules("npu_moe_gating_top_k_softmax", ops_transformer(f"{_SOFTMAX}_tiling_base.cpp"))
SOFTMAX_GATING.not_built_for(ONLY_310P, before=(9, 1), source=ops_transformer(f"{_SOFTMAX}_def.cpp"))
require_floats(SOFTMAX_GATING, "x")
SOFTMAX_GATING.require("x must have 2 or 3 axes, none empty", lambda c: c.x.dim() in (2, 3) and c.x.numel())
SOFTMAX_GATING.require(
    "k must be 1 to 1024, and at most the experts", lambda c: 0 < c.k <= min(c.x.shape[-1], 1024)
)
SOFTMAX_GATING.require(
    "finished must be bool, with a value for each row",
    lambda c: c.finished is None or (c.finished.dtype is torch.bool and c.finished.shape == c.x.shape[:-1]),
)
SOFTMAX_GATING.require(
    "x must be float16, and the experts a multiple of 16 up to 256",
    lambda c: c.x.dtype is torch.float16 and c.x.shape[-1] % 16 == 0 and c.x.shape[-1] <= 256,
    chips=ONLY_310P,
    source=Source("ChunnX/ops-transformer", "071bc7e", f"{_SOFTMAX}_tiling_310p.cpp"),
)
SOFTMAX_GATING.require(
    "more than 1024 rows give wrong results",
    lambda c: len(c.x) <= 1024,
    chips=ONLY_310P,
    source=Source("vllm-project/vllm-ascend", "v0.23.0", "vllm_ascend/_310p/fused_moe/experts_selector.py"),
)


def _group(c: Call) -> int:
    return int(c.x.shape[1] // c.group_count)


_GATING = "moe/moe_gating_top_k/op_host/moe_gating_top_k"
GATING = OpRules("npu_moe_gating_top_k", ops_transformer(f"{_GATING}_tiling.cpp"))
GATING.not_built_for(ONLY_310P, source=ops_transformer(f"{_GATING}_def.cpp"))
require_floats(GATING, "x", "bias")
GATING.require(
    "x must be [tokens, experts], and bias [experts]",
    lambda c: c.x.dim() == 2 and (c.bias is None or c.bias.shape == c.x.shape[1:]),
)
GATING.require(
    "renorm must be 0, and norm_type and group_select_mode 0 or 1",
    lambda c: c.renorm == 0 and {c.norm_type, c.group_select_mode} <= {0, 1},
)
GATING.require(
    "group_count must divide the experts, and k_group be 1 to group_count",
    lambda c: 1 <= c.k_group <= c.group_count and c.x.shape[1] % c.group_count == 0,
)
GATING.require("a group that counts its two best must have two", lambda c: _group(c) > c.group_select_mode)
GATING.require("k must be 1 to the experts of k_group groups", lambda c: 1 <= c.k <= c.k_group * _group(c))
GATING.require(
    "the groups, each padded to a multiple of 32, must hold at most 2048 experts",
    lambda c: -(-_group(c) // 32) * 32 * c.group_count <= 2048,
)

# torch_npu calls CANN's V2 on 310P, and V3 elsewhere.
_V2 = ops_transformer("moe/moe_init_routing_v2/op_host/moe_init_routing_v2_tiling.cpp")
INIT_ROUTING = OpRules(
    "npu_moe_init_routing_v2",
    ops_transformer("moe/moe_init_routing_v3/op_host/moe_init_routing_v3_tiling.cpp"),
)
require_floats(INIT_ROUTING, "x", allowed=(*FLOATS, torch.int8))
INIT_ROUTING.require(
    "x must be [tokens, width], and expert_idx int32 [tokens, k]",
    lambda c: (
        c.x.dim() == c.expert_idx.dim() == 2
        and len(c.x) == len(c.expert_idx)
        and c.expert_idx.dtype is torch.int32
    ),
)
INIT_ROUTING.require("expert_num must be positive", lambda c: c.expert_num > 0)
INIT_ROUTING.require(
    "the active experts must lie within expert_num, and end by 10240",
    lambda c: (
        not c.active_expert_range
        or 0 <= c.active_expert_range[0] < c.active_expert_range[1] <= min(c.expert_num, 10240)
    ),
    chips=A2_A3,
)
for _text, _holds in {
    "expert_tokens_num_type must be 1 or 2": lambda c: c.expert_tokens_num_type in (1, 2),
    "expert_tokens_num_flag must be set": lambda c: c.expert_tokens_num_flag,
    "drop_pad_mode must be 0": lambda c: c.drop_pad_mode == 0,
    "quant_mode must be -1 or 1": lambda c: c.quant_mode in (-1, 1),
    "active_num must be -1 or all the rows": lambda c: c.active_num in (-1, c.expert_idx.numel()),
}.items():
    INIT_ROUTING.require(_text, _holds, chips=A2_A3, before=(9, 0))
for _text, _holds in {
    "the width must be a multiple of 32": lambda c: c.x.shape[1] % 32 == 0,
    "active_num must not be negative": lambda c: c.active_num >= 0,
    "there is no quantisation": lambda c: c.quant_mode == -1 and c.x.dtype is not torch.int8,
    "every expert must be active": lambda c: list(c.active_expert_range or ()) in ([], [0, c.expert_num]),
}.items():
    INIT_ROUTING.require(_text, _holds, chips=ONLY_310P, source=_V2)

_UNPERMUTE = "moe/moe_token_unpermute/op_host/moe_token_unpermute"
UNPERMUTE = OpRules("npu_moe_token_unpermute", ops_transformer(f"{_UNPERMUTE}_def.cpp"))
require_floats(UNPERMUTE, "permuted_tokens")
UNPERMUTE.require("sorted_indices must be int32", lambda c: c.sorted_indices.dtype is torch.int32)
UNPERMUTE.require(
    "probs must be floats",
    lambda c: has_one_dtype(FLOATS if c.card.chip in A2_A3 else (torch.float16, torch.float32), c.probs),
)
UNPERMUTE.require(
    "probs must be [tokens, k], with k at most 512 and an index for each",
    lambda c: (
        c.probs is None
        or (c.probs.dim() == 2 and c.probs.shape[1] <= 512 and c.probs.numel() == c.sorted_indices.numel())
    ),
    source=ops_transformer(f"{_UNPERMUTE}_tiling.cpp"),
)
INNER_UNPERMUTE = OpRules("_npu_moe_token_unpermute", UNPERMUTE.source, UNPERMUTE.rules)
