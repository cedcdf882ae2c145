"""The prompt op and the decode op. The fused op hands some of its calls to their tilings."""

from __future__ import annotations

from collections.abc import Callable

import torch

from dlpatch.vendors.ascend.simulator.rules.attention_call import Attention, Path, in_8_3, require_shapes
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, OpRules

__all__ = ["require_decode", "require_prompt"]

_PROMPT = in_8_3("prompt_flash_attention", "prompt_flash_attention_tiling.cpp")
_DECODE = in_8_3("incre_flash_attention", "incre_flash_attention_tiling_check.cpp")
_DECODE_TILING = in_8_3("incre_flash_attention", "incre_flash_attention_tiling.cpp")
_CAUSAL_MODES = (2, 3, 4)


def _blocks_named(a: Attention) -> int:
    return sum(-(-length // a.block_size) for length in a.kv_lens)


def _covers_scores(a: Attention) -> bool:
    mask, keys = a.atten_mask, max(a.kv_lens) if a.paged else a.keys
    if not 2 <= mask.dim() <= 4 or (mask.dim() > 2 and len(mask) not in (1, a.batch)):
        return False
    return bool(mask.shape[-2] >= a.queries and mask.shape[-1] >= keys)


def require_prompt(op: OpRules, takes: Callable[[Attention], bool]) -> None:
    """Adds the rules of the prompt op's tiling."""
    path = Path(op, _PROMPT, takes)
    path.require("at most 256 heads, and 64 to a key head", lambda a: a.heads <= 256 and a.group <= 64)
    path.require("at most 65536 sequences", lambda a: a.batch <= 65536)
    path.require("sparse_mode must be 0 to 4", lambda a: 0 <= a.mode <= 4)
    path.require("this sparse_mode needs an atten_mask", lambda a: a.masked or not a.mode)
    path.require("atten_mask must be 2048 x 2048", lambda a: a.mode not in _CAUSAL_MODES or a.has_tiled_mask)
    path.require(
        "atten_mask must cover the queries and keys",
        lambda a: a.mode in _CAUSAL_MODES or not a.masked or _covers_scores(a),
    )
    path.require("the band must not be empty", lambda a: not a.masked or a.pre_tokens + a.next_tokens >= 0)
    path.require(
        "a prompt's block_size must be 128 * n, up to 1024",
        lambda a: not a.paged or (a.block_size % 128 == 0 and a.block_size <= 1024),
    )
    path.require(
        "a cached token holds at most 65535 values", lambda a: not a.paged or a.key.shape[2] <= 65535
    )
    path.require(
        "the sequences together must not name more blocks than the cache has, even shared ones",
        lambda a: not a.paged or 0 < _blocks_named(a) <= len(a.key),
    )
    path.require(
        "outside TND the head sizes must be equal, and there is no rope",
        lambda a: a.layout == "TND" or (a.sizes[0] == a.sizes[2] and not a.roped),
    )

    packed = Path(op, _PROMPT, lambda a: a.layout == "TND" and takes(a))
    packed.require("this path of TND takes bfloat16 only", lambda a: a.query.dtype is torch.bfloat16)
    packed.require("at most 4096 sequences", lambda a: a.batch <= 4096)
    packed.require(
        "at most 2**20 tokens", lambda a: a.queries <= 2**20 and (a.paged or a.keys <= 2**20), before=(8, 5)
    )
    packed.require("this path of TND cannot size the workspace of a graph", lambda a: a.workspace is None)
    packed.require(
        "this path of TND takes head sizes of 64, 128 or 192, or 192 with values of 128",
        lambda a: a.sizes[1:] in [(64, 64), (128, 128), (192, 192), (192, 128)],
    )
    packed.require("values of 192 need a key head for each head", lambda a: a.sizes[2] != 192 or a.group == 1)
    packed.require("a rope needs head sizes of 128", lambda a: not a.roped or a.sizes == (128, 128, 128))
    packed.require(
        "TND takes sparse_mode 3 or 4, or 0 without a mask",
        lambda a: a.mode in ((3, 4) if a.masked else (0,)),
    )
    packed.require(
        "sparse_mode 4 needs values of 64 or 128", lambda a: a.mode != 4 or a.sizes[2] in (64, 128)
    )
    packed.require(
        "sparse_mode 3 needs at least as many keys as queries",
        lambda a: a.mode != 3 or all(map(int.__le__, a.query_lens, a.kv_lens)),
    )


def require_decode(op: OpRules, takes: Callable[[Attention], bool]) -> None:
    """Adds the rules of the decode op's tiling."""
    path = Path(op, _DECODE, takes)
    path.require("each sequence must have one query", lambda a: a.queries == 1, source=_DECODE_TILING)
    path.require("at most 256 key heads, and 64 heads to each", lambda a: a.kv_heads <= 256 and a.group <= 64)
    path.require("at most 65536 sequences", lambda a: a.batch <= 65536, chips=A2_A3)
    path.require(
        "block_size must be 16 * n, up to 512",
        lambda a: not a.paged or (a.block_size % 16 == 0 and a.block_size <= 512),
    )
    path.require(
        "a cached token holds at most 65535 values",
        lambda a: not a.paged or a.key.shape[2] <= 65535,
        source=_DECODE_TILING,
    )
    path.require(
        "atten_mask must have a row for each sequence, as wide as the block table's tokens",
        lambda a: (
            not a.masked
            or a.mode in (3, 4)
            or (
                len(a.atten_mask) == a.batch
                and a.atten_mask.shape[-1] >= (a.keys if a.paged else max(a.kv_lens))
            )
        ),
    )


PROMPT = OpRules("npu_prompt_flash_attention", _PROMPT)
_prompt = Path(PROMPT, _PROMPT)
require_shapes(_prompt)
require_prompt(PROMPT, lambda a: True)
_prompt.require(
    "310P takes float16 only",
    lambda a: a.query.dtype is torch.float16,
    chips=ONLY_310P,
    source=in_8_3("prompt_flash_attention", "prompt_flash_attention_def.cpp"),
)
_prompt.require("310P does not take TND", lambda a: a.layout != "TND", chips=ONLY_310P)
_prompt.require(
    "310P takes at most 128 sequences of 65536 tokens",
    lambda a: a.batch <= 128 and max(a.queries, a.keys) <= 65536,
    chips=ONLY_310P,
)
_prompt.require(
    "on 310P atten_mask must be bool",
    lambda a: not a.masked or a.atten_mask.dtype is torch.bool,
    chips=ONLY_310P,
)
_prompt.require(
    "with a mask, 310P needs as many queries as keys, and a multiple of 16",
    lambda a: not a.masked or (a.queries == a.keys and a.keys % 16 == 0),
    chips=ONLY_310P,
)
_prompt.require(
    "on 310P the band must be unbounded or causal",
    lambda a: a.pre_tokens >= a.queries and (a.next_tokens == 0 or a.next_tokens >= a.keys),
    chips=ONLY_310P,
)

DECODE = OpRules("npu_incre_flash_attention", _DECODE)
_decode = Path(DECODE, _DECODE)
require_shapes(_decode)
require_decode(DECODE, lambda a: True)
_decode.require("key and value must have one head size", lambda a: a.sizes[1] == a.sizes[2])
_decode.require("inner_precise must be 0 or 1", lambda a: a.inner_precise in (0, 1), source=_DECODE_TILING)
_decode.require(
    "310P takes float16 only",
    lambda a: a.query.dtype is torch.float16,
    chips=ONLY_310P,
    source=_DECODE_TILING,
)
_decode.require("on 310P the head size must be 16 * n", lambda a: a.sizes[0] % 16 == 0, chips=ONLY_310P)
_decode.require(
    "with grouped heads, 310P takes head sizes to 128 and groups to 32",
    lambda a: a.group == 1 or (a.sizes[0] <= 128 and a.group <= 32),
    chips=ONLY_310P,
)
_decode.require(
    "with grouped heads, 310P needs BSH or BSND if paged, and else BNSD",
    lambda a: a.group == 1 or a.layout in (("BSH", "BSND") if a.paged else ("BNSD",)),
    chips=ONLY_310P,
)
_decode.require("310P takes at most 256 sequences", lambda a: a.batch <= 256, chips=ONLY_310P)
_decode.require(
    "on 310P the keys, or the whole block table, hold at most 65536 tokens",
    lambda a: a.keys <= 65536,
    chips=ONLY_310P,
)
