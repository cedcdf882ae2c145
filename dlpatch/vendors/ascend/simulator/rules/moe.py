"""The rules of gating, of sorting tokens by expert or sending them to its rank, and of putting them back."""

from __future__ import annotations

import os
from contextlib import suppress

import torch

from dlpatch.vendors.ascend.simulator.rules.operands import (
    FLOATS,
    HALVES,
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

# The all-to-all ops read HCCL_BUFFSIZE, as CANN does.
_A2, _A3 = ("A2",), ("A3",)


def _buffer_bytes() -> int:
    with suppress(KeyError, ValueError):
        return int(os.environ["HCCL_BUFFSIZE"]) * 2**20
    return 200 * 2**20


def _width(c: Call) -> int:
    return int((c.expand_x if c.x is None else c.x).shape[1])


def _busiest(c: Call) -> int:
    return int(c.global_bs // c.ep_world_size or len(c.expert_ids))


def _most_rows(c: Call) -> int:
    on_a_rank = min(c.moe_expert_num // c.ep_world_size, c.expert_ids.shape[1])
    return int(_busiest(c) * c.ep_world_size * on_a_rank)


def _window_on_a3(c: Call) -> int:
    def pages(size: int) -> int:
        return -(-size // 512) * 512

    # A row that is sent carries its scale and its origin.
    sent, returned = pages(-(-_width(c) // 16) * 32 + 44), pages(2 * _width(c))
    return int(2 * _busiest(c) * (sent * c.moe_expert_num + returned * c.expert_ids.shape[1]))


def _all_to_all(name: str, rows: str) -> OpRules:
    folder = f"mc2/{name}"
    op = OpRules(f"npu_{name}", ops_transformer(f"{folder}/op_host/op_tiling/{name}_tiling.cpp"))
    page = ops_transformer(f"{folder}/README.md")
    op.not_built_for(ONLY_310P, source=ops_transformer(f"{folder}/op_host/{name}_def.cpp"))
    require_floats(op, rows, allowed=HALVES)
    op.require(
        f"{rows} must have 2 axes, and expert_ids be int32 [tokens, k], with k of 1 to 16",
        lambda c: (
            getattr(c, rows).dim() == c.expert_ids.dim() == 2
            and c.expert_ids.dtype is torch.int32
            and 0 < c.expert_ids.shape[1] <= min(16, c.moe_expert_num)
        ),
    )
    op.require("group_ep must have 1 to 127 characters", lambda c: 0 < len(c.group_ep) < 128)
    op.require("ep_rank_id must be below ep_world_size", lambda c: 0 <= c.ep_rank_id < c.ep_world_size)
    op.require("the ranks must divide the experts", lambda c: c.moe_expert_num % c.ep_world_size == 0)
    op.require(
        "global_bs must be 0, or the ranks times at least this rank's tokens",
        lambda c: c.global_bs % c.ep_world_size == 0 and _busiest(c) >= len(c.expert_ids),
    )
    for text, holds in {
        "there must be 2 to 768 ranks": lambda c: 2 <= c.ep_world_size <= 768,
        "there must be at most 1024 experts": lambda c: c.moe_expert_num <= 1024,
        "there must be 1 to 512 tokens": lambda c: 0 < len(c.expert_ids) <= 512,
        "the width must be 1024 to 8192": lambda c: 1024 <= _width(c) <= 8192,
        "comm_alg must be empty, or a fullmesh_v": lambda c: c.comm_alg in ("", "fullmesh_v1", "fullmesh_v2"),
        "HCCL_BUFFSIZE must hold both windows twice": lambda c: _window_on_a3(c) <= _buffer_bytes(),
    }.items():
        op.require(text, holds, chips=_A3)
    for text, holds in {
        "the ranks must be a multiple of 8, up to 256": lambda c: c.ep_world_size in range(8, 257, 8),
        "there must be at most 512 experts": lambda c: c.moe_expert_num <= 512,
        "there must be 1 to 256 tokens": lambda c: 0 < len(c.expert_ids) <= 256,
        "the width must be a multiple of 32, up to 7168": lambda c: _width(c) in range(32, 7169, 32),
        "comm_alg must be empty, fullmesh or hierarchy": lambda c: (
            c.comm_alg in ("", "fullmesh", "hierarchy")
        ),
    }.items():
        op.require(text, holds, chips=_A2)
    # The tiling does not check these, but the kernel relies on them.
    for text, holds in {
        "there must be at least 16 ranks": lambda c: c.ep_world_size >= 16,
        "a rank must have at most 24 experts": lambda c: c.moe_expert_num <= 24 * c.ep_world_size,
        "HCCL_BUFFSIZE must hold the rows twice, and 4 MiB": lambda c: (
            4 * _most_rows(c) * _width(c) + 4 * 2**20 <= _buffer_bytes()
        ),
    }.items():
        op.require(text, holds, chips=_A2, source=page)
    return op


DISPATCH = _all_to_all("moe_distribute_dispatch_v2", "x")
DISPATCH.require("x must have a row for each of expert_ids", lambda c: len(c.x) == len(c.expert_ids))
DISPATCH.require("expert_token_nums_type must be 0 or 1", lambda c: c.expert_token_nums_type in (0, 1))

COMBINE = _all_to_all("moe_distribute_combine_v2", "expand_x")
COMBINE.require(
    "expert_scales must be float32, in the shape of expert_ids",
    lambda c: c.expert_scales.dtype is torch.float32 and c.expert_scales.shape == c.expert_ids.shape,
)
COMBINE.require(
    "expand_x and assist_info_for_combine must have room for the most rows that a rank can get",
    lambda c: len(c.expand_x) >= _most_rows(c) and len(c.assist_info_for_combine) >= 128 * _most_rows(c),
    chips=_A3,
)
COMBINE.require(
    "ep_send_counts must be int32, with a count for each expert",
    lambda c: c.ep_send_counts.dtype is torch.int32 and len(c.ep_send_counts) >= c.moe_expert_num,
)
COMBINE.require(
    "tp_send_counts must have a count for each rank of group_tp",
    lambda c: c.tp_send_counts is not None and len(c.tp_send_counts) == c.tp_world_size,
    chips=_A3,
)
