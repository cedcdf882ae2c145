"""The rules of the two ops for the gated delta rule."""

from __future__ import annotations

import torch

from dlpatch.vendors.ascend.simulator.rules.attention_call import in_8_5
from dlpatch.vendors.ascend.simulator.rules.operands import has_one_dtype
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules, Source


def _later(commit: str, op: str) -> Source:
    return Source("ChunnX/ops-transformer", commit, f"attention/{op}/op_host/{op}_tiling.cpp")


def _shapes_fit(c: Call, state: torch.Tensor) -> bool:
    return bool(
        c.query.dim() == c.value.dim() == 3
        and c.query.shape == c.key.shape
        and c.beta.shape == c.value.shape[:2] == (len(c.query), state.shape[1])
        and state.shape[2:] == (c.value.shape[2], c.key.shape[2])
        and c.value.numel()
        and c.value.shape[1] % c.key.shape[1] == 0
    )


def _require_operands(op: OpRules, state: str) -> None:
    op.require(
        f"beta, {state}, actual_seq_lengths and scale must be given",
        lambda c: all(x is not None for x in (c.beta, getattr(c, state), c.actual_seq_lengths, c.scale)),
    )
    op.require(
        f"query, key, value, beta and {state} must be bfloat16",
        lambda c: has_one_dtype([torch.bfloat16], c.query, c.key, c.value, c.beta, getattr(c, state)),
    )
    op.require(
        "the tensors must agree on their tokens, heads and sizes, and key heads must divide value heads",
        lambda c: _shapes_fit(c, getattr(c, state)),
    )
    op.require(
        "actual_seq_lengths must be int32, with one axis",
        lambda c: (c.actual_seq_lengths.dtype, c.actual_seq_lengths.dim()) == (torch.int32, 1),
    )
    op.require(
        "g must be float32, in beta's shape",
        lambda c: c.g is None or (c.g.dtype, c.g.shape) == (torch.float32, c.beta.shape),
    )


_OP = "recurrent_gated_delta_rule"
_DEFINITION = in_8_5(_OP, f"{_OP}_def.cpp")
RECURRENT = OpRules(f"npu_{_OP}", in_8_5(_OP, f"{_OP}_tiling.cpp"))
RECURRENT.not_built_for(ONLY_310P, source=_DEFINITION)
RECURRENT.not_built_for(A2_A3, before=(8, 5), source=_DEFINITION)
_require_operands(RECURRENT, "state")
RECURRENT.require(
    "at most 256 heads, of up to 512", lambda c: c.state.shape[1] <= 256 and max(c.state.shape[2:]) <= 512
)
RECURRENT.require(
    "ssm_state_indices must be int32, with a slot for each token",
    lambda c: (
        c.ssm_state_indices is not None
        and (c.ssm_state_indices.dtype, c.ssm_state_indices.shape) == (torch.int32, c.query.shape[:1])
    ),
)
RECURRENT.require(
    "num_accepted_tokens must be int32", lambda c: has_one_dtype([torch.int32], c.num_accepted_tokens)
)
RECURRENT.require("there is no gk", lambda c: c.gk is None, before=(9, 0))
RECURRENT.require(
    "gk must be float32 [tokens, value heads, key size]",
    lambda c: c.gk is None or (c.gk.dtype, c.gk.shape) == (torch.float32, (*c.beta.shape, c.key.shape[2])),
    source=_later("91d9868", _OP),
)
RECURRENT.require(
    "the state must have at least as many slots as there are tokens",
    lambda c: len(c.state) >= len(c.query),
    since=(9, 0),
    source=_later("91d9868", _OP),
)
FUNCTIONAL = OpRules(f"npu_{_OP}_functional", RECURRENT.source, RECURRENT.rules)

CHUNK = OpRules("npu_chunk_gated_delta_rule", _later("03778f5", "chunk_gated_delta_rule"))
CHUNK.not_built_for(ONLY_310P)
CHUNK.not_built_for(A2_A3, before=(9, 1))
_require_operands(CHUNK, "initial_state")
CHUNK.require(
    "there must be a state for each sequence", lambda c: len(c.initial_state) == len(c.actual_seq_lengths)
)
CHUNK.require(
    "at most 64 heads, of up to 128",
    lambda c: c.initial_state.shape[1] <= 64 and max(c.initial_state.shape[2:]) <= 128,
)
