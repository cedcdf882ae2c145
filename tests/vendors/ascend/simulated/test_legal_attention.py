"""At real models' sizes and on every card, each call of the attention and cache kernels is legal."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.batch import Batch

from .legality import every_card, meta, on_card
from .real_models import CACHE_BYTES, SHARES, token_counts


@every_card
@settings(max_examples=10, deadline=None, database=None)
@given(model=st.sampled_from(SHARES), tokens=token_counts.filter(bool))
def test_cache_writes(chip, cann, model, tokens):
    with on_card(chip, cann) as card:
        dtype, row = card.dtypes[0], (model.kv_heads, model.head_dim)
        blocks = CACHE_BYTES // (2 * model.layers * 128 * row[0] * row[1] * dtype.itemsize)
        write = card.build(ops.CacheWrite, ops.CacheSpec(dtype=dtype, kv_heads=row[0], head_dim=row[1]))
        batch = Batch([tokens], [tokens], meta(1, 1024, dtype=torch.int32), meta(tokens, dtype=torch.int32))
        new, cache = meta(tokens, *row, dtype=dtype), meta(blocks, 128, *row, dtype=dtype)
        write(new, new, cache, cache, batch)
    assert card.calls.count("npu_scatter_nd_update_") == 2
