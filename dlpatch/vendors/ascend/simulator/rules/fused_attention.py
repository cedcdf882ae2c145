"""The fused attention op. Its tiling picks one of five paths for a call, and each has its own rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from dlpatch.vendors.ascend.simulator.rules.attention_call import (
    Attention,
    Path,
    in_8_3,
    in_8_5,
    require_shapes,
)
from dlpatch.vendors.ascend.simulator.rules.flash_attention import require_decode, require_prompt
from dlpatch.vendors.ascend.simulator.rules.rule import ONLY_310P, Call, OpRules, Rule

__all__ = ["FUSED"]

_OP = "fused_infer_attention_score"
_TILING = in_8_5(_OP, f"{_OP}_tiling.cpp")


def _is_split_fuse(a: Attention) -> bool:
    # Later sources of 9 also take ungrouped heads and other block sizes here, but 9.0's own was not found.
    modes = (0, 3, 4) if a.card.cann >= (9, 0) else (0, 3)
    return (
        a.layout == "TND"
        and not a.roped
        and a.learnable_sink is None
        and not a.inner_precise
        and a.group > 1
        and a.mode in modes
        and a.sizes[0] == a.sizes[2] <= 256
        and (not a.paged or a.block_size == 128)
    )


def _path_of(a: Attention) -> str:
    """Returns the path that the tiling picks, after its functions IsUsingFAI, RouteToFia and IsUsingIFA."""
    size, _, value_size = a.sizes
    if a.card.cann >= (8, 5) and not a.has_int8_cache:
        if _is_split_fuse(a):
            return "split fuse"
        if a.roped or size != value_size or size in (64, 128):
            return "general"
    if size == 512 if a.layout == "TND" else a.queries == 1 or (a.roped and size == 512):
        return "latent" if a.roped else "decode"
    return "prompt"


def _takes(name: str) -> Callable[[Attention], bool]:
    return lambda a: _path_of(a) == name


def _ropes_fit(a: Attention) -> bool:
    return bool(
        a.query_rope.dtype == a.key_rope.dtype == a.query.dtype
        and a.query_rope.shape[:-1] == a.query.shape[:-1]
        and a.key_rope.shape[:-1] == a.key.shape[:-1]
        and a.query_size(a.query_rope) == a.kv_size(a.key_rope) == 64
    )


def _scales_fit(a: Attention) -> bool:
    keys, values, heads, size = a.key_antiquant_scale, a.value_antiquant_scale, a.kv_heads, a.sizes[1]
    shapes = [(1,), (1, heads * size), (1, heads, size), (1, heads, 1, size), (1, 1, heads, size)]
    return bool(keys.dtype == values.dtype == a.query.dtype and keys.shape == values.shape in shapes)


def _bias_fits(a: Attention) -> bool:
    bias = a.pse_shift
    if a.layout == "TND" or a.roped or (bias.dtype, bias.dim()) != (a.query.dtype, 4):
        return False
    sequences, heads, queries, keys = bias.shape
    return bool(sequences in (1, a.batch) and heads == a.heads and queries >= a.queries and keys >= a.keys)


def _has_latent_heads(a: Attention) -> bool:
    return a.kv_heads == 1 and a.heads in (1, 2, 4, 8, 16, 32, 64, 128)


FUSED = OpRules(f"npu_{_OP}", _TILING)
FUSED.not_built_for(ONLY_310P, source=in_8_3(_OP, f"{_OP}_def.cpp"))
_every = Path(FUSED, _TILING)
require_shapes(_every, takes_int8=True)
_every.require("query_rope and key_rope come together", lambda a: a.roped == (a.key_rope is not None))
_every.require(
    "the ropes must be 64 wide, and otherwise like query and key", lambda a: not a.roped or _ropes_fit(a)
)

_every.require(
    "pse_shift must be like the query, outside TND, and [sequences, heads, queries, the table's tokens]",
    lambda a: a.pse_shift is None or _bias_fits(a),
    source=in_8_3("incre_flash_attention", "incre_flash_attention_tiling_check.cpp"),
)
_sinks = Path(FUSED, in_8_3(_OP, f"{_OP}_tiling.cpp"), lambda a: a.learnable_sink is not None)
_sinks.require(
    "sinks need TND, and values of 64 or 128", lambda a: a.layout == "TND" and a.sizes[2] in (64, 128)
)
_sinks.require(
    "there must be a sink for each head, in bfloat16",
    lambda a: (a.learnable_sink.dtype, a.learnable_sink.shape) == (torch.bfloat16, (a.heads,)),
)

_SCALES = in_8_3("incre_flash_attention", "incre_flash_attention_tiling.cpp")
Path(FUSED, _SCALES).require(
    "an int8 cache needs scales for keys and values, and any other takes none",
    lambda a: (
        (a.key_antiquant_scale is not None) == (a.value_antiquant_scale is not None) == a.has_int8_cache
    ),
)
_int8 = Path(
    FUSED,
    in_8_3("incre_flash_attention", "incre_flash_attention_tiling_check.cpp"),
    lambda a: a.has_int8_cache,
)
_int8.require("an int8 latent needs an int8 query", lambda a: not a.roped)
_int8.require("there are rules for an int8 cache in decode only", _takes("decode"))
_int8.require(
    "with an int8 cache, block_size must be 32 * n", lambda a: not a.paged or a.block_size % 32 == 0
)
_int8.require("the scales must have the query's dtype, and one shape that fits", _scales_fit, source=_SCALES)

require_prompt(FUSED, _takes("prompt"))
Path(FUSED, in_8_3(_OP, f"{_OP}_tiling.cpp"), _takes("prompt")).require(
    "a prompt's head size must be 16 * n", lambda a: a.sizes[0] % 16 == 0
)
require_decode(FUSED, _takes("decode"))

_latent = Path(FUSED, in_8_3(_OP, f"{_OP}_tiling_check_feature.cpp"), _takes("latent"))
_latent.require("a latent must be 512 wide, and paged", lambda a: a.sizes == (512, 512, 512) and a.paged)
_latent.require("a latent has one key head, and 2**n heads up to 128", _has_latent_heads)
_latent.require("a latent's block_size must be 16 or 128", lambda a: a.block_size in (16, 128))
_latent.require("a latent takes at most 16 queries a sequence", lambda a: max(a.query_lens) <= 16)
_latent.require("a latent gives no softmax_lse", lambda a: not a.softmax_lse_flag)
_latent.require("at most 65536 sequences", lambda a: a.batch <= 65536)
_latent.require("at most 2**19 queries", lambda a: a.queries <= 2**19)
_latent.require(
    "a latent takes sparse_mode 3 with a 2048 x 2048 atten_mask, or 0 without one",
    lambda a: (a.mode == 3 and a.has_tiled_mask) or (a.mode == 0 and not a.masked),
)

_general = Path(FUSED, in_8_5(_OP, f"arch32/{_OP}_tiling_check_feature.cpp"), _takes("general"))
_general.require(
    "with a rope the head sizes must be 128 or 512, and unequal ones must be 192 and 128",
    lambda a: a.sizes[1:] in ([(128, 128), (512, 512)] if a.roped else [(64, 64), (128, 128), (192, 128)]),
)
_general.require(
    "a latent has one key head, and 2**n heads up to 128", lambda a: a.sizes[0] != 512 or _has_latent_heads(a)
)
_general.require("a latent takes sparse_mode 0, 3 or 4", lambda a: a.sizes[0] != 512 or a.mode in (0, 3, 4))
_general.require(
    "block_size must be 16 * n, up to 1024",
    lambda a: not a.paged or (a.block_size % 16 == 0 and a.block_size <= 1024),
)
_general.require("at most 65536 sequences", lambda a: a.batch <= 65536)
_general.require("this sparse_mode needs an atten_mask", lambda a: a.masked or not a.mode)
_general.require("atten_mask must be 2048 x 2048", lambda a: a.mode < 2 or a.has_tiled_mask)
_general.require(
    "with sparse_mode 0 or 1, TND and ropes take no mask of two axes",
    lambda a: a.mode > 1 or not a.masked or a.atten_mask.dim() > 2 or not (a.roped or a.layout == "TND"),
)

_split_fuse = Path(FUSED, _TILING, _takes("split fuse"))
_split_fuse.require("this sparse_mode needs an atten_mask", lambda a: a.masked or not a.mode)
_split_fuse.require("sparse_mode 0 takes no atten_mask", lambda a: a.mode or not a.masked)
_split_fuse.require("atten_mask must be 2048 x 2048", lambda a: not a.masked or a.has_tiled_mask)
_split_fuse.require("the band must not be empty", lambda a: a.mode != 4 or a.pre_tokens + a.next_tokens >= 0)

#: The second version reaches the same tiling, and has other names for these arguments.
_RENAMED = {
    "num_query_heads": "num_heads",
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
}


def _as_first_version(rule: Rule, call: Call) -> object:
    if call.query.dtype is torch.int8:
        return True
    vars(call).update({old: getattr(call, new) for new, old in _RENAMED.items()})
    return rule.holds(call)


SECOND_VERSION = OpRules(
    f"npu_{_OP}_v2", _TILING, [replace(rule, holds=partial(_as_first_version, rule)) for rule in FUSED.rules]
)
