"""The rules of the norms, the gated activation, the rotary embeddings and the sampler's filter."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.rules.operands import (
    FLOATS,
    has_one_dtype,
    ops_nn,
    ops_transformer,
    require_floats,
)
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules, Source

#: The unified buffer of one vector core.
_BUFFER_BYTES = {"A2": 196608, "A3": 196608, "310P": 262144}


def _is_normalisable(x: Tensor, gamma: Tensor) -> bool:
    return 1 <= gamma.dim() <= x.dim() <= 8 and x.shape[-gamma.dim() :] == gamma.shape and x.numel() > 0


_NORM_SHAPES = "the input must not be empty, must have at most 8 axes, and must end with gamma's"

RMS_NORM = OpRules("npu_rms_norm", ops_nn("norm/rms_norm/op_host/rms_norm_tiling.cpp"))
require_floats(RMS_NORM, "input")
RMS_NORM.require(_NORM_SHAPES, lambda c: _is_normalisable(c.input, c.gamma))
RMS_NORM.require(
    "gamma must have the input's dtype, or float32 on A2 and A3",
    lambda c: c.gamma.dtype is c.input.dtype or (c.gamma.dtype is torch.float32 and c.card.chip in A2_A3),
    source=ops_nn("norm/rms_norm/op_host/rms_norm_def.cpp"),
)
RMS_NORM.require("epsilon must not be negative", lambda c: c.epsilon >= 0)
RMS_NORM.require(
    "a row must hold at least 32 bytes",
    lambda c: c.gamma.numel() * c.input.itemsize >= 32,
    chips=ONLY_310P,
    source=ops_nn("norm/rms_norm/docs/aclnnRmsNorm.md", "v9.0.0"),
)

ADD_RMS_NORM = OpRules("npu_add_rms_norm", ops_nn("norm/add_rms_norm/op_host/add_rms_norm_tiling.cpp"))
require_floats(ADD_RMS_NORM, "x1", "x2", "gamma")
ADD_RMS_NORM.require("x1 and x2 must have one shape", lambda c: c.x1.shape == c.x2.shape)
ADD_RMS_NORM.require(_NORM_SHAPES, lambda c: _is_normalisable(c.x1, c.gamma))
ADD_RMS_NORM.require("epsilon must not be negative", lambda c: c.epsilon >= 0)

SWIGLU = OpRules("npu_swiglu", ops_nn("activation/swi_glu/op_host/swi_glu_tiling.cpp"))
require_floats(SWIGLU, "input")
SWIGLU.require("the input must not be empty", lambda c: c.input.numel())
SWIGLU.require("the size of dim must be even", lambda c: c.input.shape[c.dim] % 2 == 0)
SWIGLU.require(
    "each half must be a multiple of 64 bytes",
    lambda c: math.prod(c.input.shape[c.dim :]) * c.input.itemsize % 128 == 0,
    chips=ONLY_310P,
)

_CLIPPED = "activation/clipped_swiglu/op_host/clipped_swiglu"
CLIPPED_SWIGLU = OpRules("npu_clipped_swiglu", ops_nn(f"{_CLIPPED}_tiling.cpp"))
CLIPPED_SWIGLU.not_built_for(ONLY_310P, source=ops_nn(f"{_CLIPPED}_def.cpp"))
CLIPPED_SWIGLU.not_built_for(A2_A3, before=(8, 5), source=ops_nn(f"{_CLIPPED}_def.cpp"))
require_floats(CLIPPED_SWIGLU, "x")
CLIPPED_SWIGLU.require("the size of dim must be even", lambda c: c.x.shape[c.dim] % 2 == 0)
CLIPPED_SWIGLU.require("group_index must be int64", lambda c: has_one_dtype([torch.int64], c.group_index))


def _heads_fit(c: Call) -> bool:
    """Says whether one token fits a core. Steps of few tokens need less, but every model has longer ones."""
    width, item = c.cos.shape[-1], c.query.itemsize
    is_cast = c.query.dtype is torch.bfloat16
    heads = (c.query.shape[-2] + c.key.shape[-2]) * width * (4 if is_cast else item)
    return bool(5 * heads + 4 * width * item + is_cast * 8 * width <= _BUFFER_BYTES[c.card.chip])


_ROTARY_FILE = "posembedding/apply_rotary_pos_emb/op_host/apply_rotary_pos_emb_tiling.cpp"
_NEW_ROTARY = Source("ChunnX/ops-transformer", "334b050", _ROTARY_FILE)

ROTARY = OpRules("npu_apply_rotary_pos_emb", ops_transformer(_ROTARY_FILE))
require_floats(ROTARY, "query", "key", "cos", "sin")
# Older torch_npu calls BSND "BSH".
ROTARY.require("the layout must be BSND", lambda c: c.layout in ("BSND", "BSH"), before=(8, 5))
ROTARY.require(
    "the layout must be BSND or TND", lambda c: c.layout in ("BSND", "BSH", "TND"), source=_NEW_ROTARY
)
ROTARY.require("the kernels rotate halves only", lambda c: c.rotary_mode == "half")
ROTARY.require(
    "each input must have the layout's axes, and must not be empty",
    lambda c: all(
        x.dim() == (3 if c.layout == "TND" else 4) and x.numel() for x in (c.query, c.key, c.cos, c.sin)
    ),
)
ROTARY.require(
    "cos and sin must have one head, and each input the same tokens",
    lambda c: (
        c.cos.shape == c.sin.shape
        and c.cos.shape[-2] == 1
        and c.query.shape[:-2] == c.key.shape[:-2] == c.cos.shape[:-2]
    ),
)
ROTARY.require(
    "the head size must be 128",
    lambda c: c.query.shape[-1] == c.key.shape[-1] == c.cos.shape[-1] == 128,
    before=(8, 5),
)
ROTARY.require(
    "the head size must be 64 or 128",
    lambda c: c.query.shape[-1] == c.key.shape[-1] == c.cos.shape[-1] in (64, 128),
    source=_NEW_ROTARY,
)
ROTARY.require(
    "query and key must have at most 255 heads together",
    lambda c: c.query.shape[-2] + c.key.shape[-2] <= 255,
    source=_NEW_ROTARY,
)
ROTARY.require("one token's heads must fit the unified buffer", _heads_fit)


def _interleaved_angles_fit(c: Call) -> bool:
    """Says whether the angles vary along one axis at most."""
    sizes = [(size, full) for size, full in zip(c.r1.shape[:3], c.input.shape, strict=False) if size != 1]
    return len(sizes) == 1 or (not sizes and 1 in c.input.shape[:3])


_ROTARY_MUL = "posembedding/rotary_position_embedding/op_host/"
ROTARY_MUL = OpRules("npu_rotary_mul", ops_transformer(f"{_ROTARY_MUL}rope_rotate_half_tiling.cpp"))
ROTARY_MUL.not_built_for(ONLY_310P, source=ops_transformer(f"{_ROTARY_MUL}rotary_position_embedding_def.cpp"))
require_floats(ROTARY_MUL, "input", "r1", "r2")
ROTARY_MUL.require(
    "each input must have 4 axes, and cos and sin one shape that broadcasts to the input's",
    lambda c: (
        c.input.dim() == c.r1.dim() == 4
        and c.r1.shape == c.r2.shape
        and all(size in (1, full) for size, full in zip(c.r1.shape, c.input.shape, strict=True))
    ),
)
ROTARY_MUL.require(
    "the head size must be the angles', even, and at most 896",
    lambda c: c.input.shape[-1] == c.r1.shape[-1] <= 896 and c.input.shape[-1] % 2 == 0,
)
ROTARY_MUL.require(
    "interleaved angles must vary along one axis only",
    lambda c: c.rotary_mode == "half" or _interleaved_angles_fit(c),
    source=ops_transformer(f"{_ROTARY_MUL}rope_interleaved_tiling.cpp"),
)

_FILTER = "index/apply_top_k_top_p_with_sorted/op_host/"
TOP_K_TOP_P = OpRules("npu_top_k_top_p", ops_nn(f"{_FILTER}op_api/aclnn_apply_top_k_top_p.cpp"))
TOP_K_TOP_P.not_built_for(ONLY_310P, source=ops_nn(f"{_FILTER}apply_top_k_top_p_with_sorted_def.cpp"))
TOP_K_TOP_P.require("one of p and k must be given", lambda c: c.p is not None or c.k is not None)
TOP_K_TOP_P.require(
    "logits and p must have one float dtype, and k int32",
    lambda c: has_one_dtype(FLOATS, c.logits, c.p) and has_one_dtype([torch.int32], c.k),
)
TOP_K_TOP_P.require(
    "logits must have 2 axes, and p and k a value for each row",
    lambda c: c.logits.dim() == 2 and all(x is None or x.shape == c.logits.shape[:1] for x in (c.p, c.k)),
)
