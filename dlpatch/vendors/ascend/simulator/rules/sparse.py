"""The rules of the indexer and of sparse attention."""

from __future__ import annotations

import torch

from dlpatch.vendors.ascend.simulator.rules.attention_call import in_8_5
from dlpatch.vendors.ascend.simulator.rules.operands import HALVES, has_one_dtype, require_floats
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules, Source


def _lengths_fit(c: Call, kv_lens: torch.Tensor | None) -> bool:
    given = c.actual_seq_lengths_query, kv_lens
    if kv_lens is None or any(
        x is None or x.dtype is not torch.int32 or x.shape != (len(kv_lens),) for x in given
    ):
        return False
    return c.layout_query == "TND" or len(c.query) == len(kv_lens)


def _table_fits(c: Call) -> bool:
    table, block_size = c.block_table, c.key.shape[1]
    fits = (table.dtype, table.dim(), len(table)) == (torch.int32, 2, len(c.actual_seq_lengths_query))
    return fits and block_size % 16 == 0 and block_size <= 1024


def _require_common(op: OpRules, layout: str, kv_lens: str) -> None:
    op.not_built_for(ONLY_310P)
    op.not_built_for(A2_A3, before=(8, 5))
    op.require(
        "the query must be in TND or BSND",
        lambda c: c.layout_query in ("TND", "BSND") and c.query.dim() == len(c.layout_query),
    )
    op.require(
        "there are rules only for keys in PA_BSND with a block_table, or in BSND like the query without one",
        lambda c: (
            getattr(c, layout) == "PA_BSND"
            if c.block_table is not None
            else getattr(c, layout) == c.layout_query == "BSND"
        ),
    )
    op.require("the keys must have 4 axes, and one head", lambda c: c.key.dim() == 4 and c.key.shape[2] == 1)
    op.require(
        "both lengths must be int32, with one for each sequence",
        lambda c: _lengths_fit(c, getattr(c, kv_lens)),
    )
    op.require(
        "block_table must be int32 with a row for each sequence, and a block 16 * n tokens, up to 1024",
        lambda c: c.block_table is None or _table_fits(c),
    )
    op.require("sparse_mode must be 0 or 3", lambda c: c.sparse_mode in (0, 3))


def _require_of_an_indexer(op: OpRules) -> None:
    _require_common(op, "layout_key", "actual_seq_lengths_key")
    op.require("the head size must be 128", lambda c: c.query.shape[-1] == c.key.shape[-1] == 128)
    op.require(
        "there must be a weight for each token and head", lambda c: c.weights.shape == c.query.shape[:-1]
    )
    op.require("sparse_count must be 1 to 2048", lambda c: 1 <= c.sparse_count <= 2048)


def _require_indices(op: OpRules) -> None:
    op.require(
        "sparse_indices must be int32, with a row for each token and one head",
        lambda c: (
            has_one_dtype([torch.int32], c.sparse_indices)
            and c.sparse_indices.shape[:-1] == (*c.query.shape[:-2], 1)
        ),
    )


def _page(op: OpRules, branch: str) -> Source:
    return Source("Ascend/op-plugin", branch, f"torch_npu-{op.op}.md")


def _copied_tiling(op: str) -> Source:
    return Source("vllm-project/vllm-ascend", "182b75e", f"csrc/attention/{op}/op_host/{op}_tiling.cpp")


INDEXER = OpRules("npu_lightning_indexer", in_8_5("lightning_indexer", "lightning_indexer_tiling.cpp"))
_require_of_an_indexer(INDEXER)
require_floats(INDEXER, "query", "key", "weights", allowed=HALVES)
INDEXER.require("at most 64 heads", lambda c: c.query.shape[-2] <= 64, source=_page(INDEXER, "26.0.0"))

INT8_INDEXER = OpRules("npu_quant_lightning_indexer", _copied_tiling("lightning_indexer_quant"))
_require_of_an_indexer(INT8_INDEXER)
INT8_INDEXER.require("query and key must be int8", lambda c: has_one_dtype([torch.int8], c.query, c.key))
INT8_INDEXER.require(
    "the weights and both scales must be float16",
    lambda c: has_one_dtype([torch.float16], c.weights, c.query_dequant_scale, c.key_dequant_scale),
)
INT8_INDEXER.require("both quant modes must be 0", lambda c: c.query_quant_mode == c.key_quant_mode == 0)
INT8_INDEXER.require(
    "there must be a scale for each token and head",
    lambda c: (
        (c.query_dequant_scale.shape, c.key_dequant_scale.shape) == (c.query.shape[:-1], c.key.shape[:-1])
    ),
)
INT8_INDEXER.require(
    "exactly 64 heads", lambda c: c.query.shape[-2] == 64, before=(9, 1), source=_page(INT8_INDEXER, "26.0.0")
)
INT8_INDEXER.require(
    "at most 64 heads", lambda c: c.query.shape[-2] <= 64, source=_page(INT8_INDEXER, "26.1.0")
)

SPARSE = OpRules("npu_sparse_flash_attention", _copied_tiling("sparse_flash_attention"))
_require_common(SPARSE, "layout_kv", "actual_seq_lengths_kv")
SPARSE.require(
    "attention_mode must be 2, with both ropes",
    lambda c: c.attention_mode == 2 and c.query_rope is not None and c.key_rope is not None,
)
require_floats(SPARSE, "query", "key", "value", "query_rope", "key_rope", allowed=HALVES)
SPARSE.require(
    "query, key and value must be 512 wide, with ropes of 64",
    lambda c: (
        c.query.shape[-1] == c.key.shape[-1] == 512
        and c.value.shape == c.key.shape
        and (c.query_rope.shape, c.key_rope.shape) == ((*c.query.shape[:-1], 64), (*c.key.shape[:-1], 64))
    ),
)
SPARSE.require("there must be up to 64 heads, or 128", lambda c: c.query.shape[-2] in (*range(1, 65), 128))
_require_indices(SPARSE)

INT8_SPARSE = OpRules(
    "npu_kv_quant_sparse_flash_attention", _copied_tiling("kv_quant_sparse_flash_attention")
)
_require_common(INT8_SPARSE, "layout_kv", "actual_seq_lengths_kv")
require_floats(INT8_SPARSE, "query", allowed=HALVES)
INT8_SPARSE.require("key and value must be int8", lambda c: has_one_dtype([torch.int8], c.key, c.value))
INT8_SPARSE.require(
    "attention_mode and both quant modes must be 2, and quant_scale_repo_mode 1",
    lambda c: (
        c.attention_mode == c.key_quant_mode == c.value_quant_mode == 2 and c.quant_scale_repo_mode == 1
    ),
)
INT8_SPARSE.require(
    "the query must be 576 wide and the key 656, with tiles of 128 and a rope of 64",
    lambda c: (c.query.shape[-1], c.key.shape[-1], c.tile_size, c.rope_head_dim) == (576, 656, 128, 64),
)
INT8_SPARSE.require(
    "there must be a power of two up to 128 heads",
    lambda c: c.query.shape[-2] in (1, 2, 4, 8, 16, 32, 64, 128),
)
_require_indices(INT8_SPARSE)
