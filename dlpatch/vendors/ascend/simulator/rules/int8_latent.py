"""The second version of the fused attention op, as far as it decodes over an int8 latent."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from dlpatch.vendors.ascend.simulator.rules.attention_call import in_8_3
from dlpatch.vendors.ascend.simulator.rules.rule import ONLY_310P, Call, OpRules, Rule

__all__ = ["INT8_LATENT"]

_OP = "fused_infer_attention_score"
_TILING = in_8_3("incre_flash_attention", "incre_flash_attention_tiling.cpp")
_CHECK = in_8_3("incre_flash_attention", "incre_flash_attention_tiling_check.cpp")


def _if_int8(rule: Rule, c: Call) -> object:
    return c.query.dtype is not torch.int8 or rule.holds(c)


def _scales_fit(c: Call) -> bool:
    scales = c.dequant_scale_query, c.dequant_scale_key, c.dequant_scale_value
    found = [None if x is None else (x.dtype, x.shape) for x in scales]
    return found == [(torch.float32, shape) for shape in (c.query.shape[:-1], (1,), (1,))]


def _lengths_fit(c: Call) -> bool:
    table, lengths = c.block_table, c.actual_seq_kvlen or ()
    fits = (table.dtype, table.dim()) == (torch.int32, 2) and len(table) == len(lengths) == len(c.query)
    return fits and all(0 <= length <= table.shape[1] * c.block_size for length in lengths)


INT8_LATENT = OpRules(f"npu_{_OP}_v2", _CHECK)
INT8_LATENT.not_built_for(ONLY_310P, source=in_8_3(_OP, f"{_OP}_def.cpp"))
INT8_LATENT.require(
    "there are rules for an int8 query only with an int8 cache, in BSND with one query a sequence",
    lambda c: (
        c.query.dtype == c.key.dtype == c.value.dtype == torch.int8
        and (c.input_layout, c.query.dim(), c.query.shape[1]) == ("BSND", 4, 1)
    ),
)
INT8_LATENT.require(
    "an int8 query needs both ropes, in bfloat16",
    lambda c: all(x is not None and x.dtype is torch.bfloat16 for x in (c.query_rope, c.key_rope)),
    source=_TILING,
)
INT8_LATENT.require(
    "an int8 query needs a paged cache in NZ",
    lambda c: c.block_table is not None and c.key.dim() == 5,
    source=_TILING,
)
INT8_LATENT.require("in NZ, block_size must be 128", lambda c: c.block_size == 128)
INT8_LATENT.require(
    "a latent has one key head, and 2**n heads up to 128",
    lambda c: c.num_key_value_heads == 1 and c.num_query_heads in (1, 2, 4, 8, 16, 32, 64, 128),
)
INT8_LATENT.require(
    "each head of the query must be 512 wide, with a rope of 64",
    lambda c: (
        c.query.shape[2:] == (c.num_query_heads, 512) and c.query_rope.shape == (*c.query.shape[:3], 64)
    ),
)
INT8_LATENT.require(
    "the caches must be [blocks, 1, tiles, block_size, 32 bytes]",
    lambda c: (
        c.key.shape == c.value.shape == (len(c.key), 1, 16, 128, 32)
        and c.key_rope.shape == (len(c.key), 1, 4, 128, 16)
    ),
)
INT8_LATENT.require(
    "the scales must be float32: one for each token and head of the query, and one for the cache",
    _scales_fit,
    source=_TILING,
)
INT8_LATENT.require(
    "the modes must be 3 for the query and 0 for the cache, which has no offsets",
    lambda c: (
        (c.query_quant_mode, c.key_quant_mode or 0, c.value_quant_mode or 0) == (3, 0, 0)
        and c.dequant_offset_key is c.dequant_offset_value is None
    ),
    source=_TILING,
)
INT8_LATENT.require(
    "one query a sequence takes sparse_mode 0 and no mask",
    lambda c: not c.sparse_mode and c.atten_mask is None,
)
INT8_LATENT.require("block_table must be int32, and hold each sequence's keys", _lengths_fit)
INT8_LATENT.require("at most 65536 sequences", lambda c: len(c.query) <= 65536)
INT8_LATENT.rules = [replace(rule, holds=partial(_if_int8, rule)) for rule in INT8_LATENT.rules]
