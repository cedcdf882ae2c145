"""At real models' sizes and on every card, each call of the attention and cache kernels is legal."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.batch import Batch
from dlpatch.vendors.ascend import vendor

from .legality import every_card, meta, on_card
from .real_models import CACHE_BYTES, MAX_CONTEXT, SHARES

FUSED = "npu_fused_infer_attention_score"
ALWAYS_FUSED = ("Llama", "Qwen3", "Mistral", "DeepSeek")
examples = settings(max_examples=12, deadline=None, database=None)


def like_query(query, **_):
    return torch.empty_like(query)


RESULTS = {
    FUSED: lambda query, **_: (torch.empty_like(query), query.new_empty(0)),
    "npu_incre_flash_attention": like_query,
    "npu_prompt_flash_attention": like_query,
}

_histories = st.one_of(st.integers(1, 5000), st.sampled_from([60000, 65535, MAX_CONTEXT - 8192]))
_new = st.one_of(st.integers(2, 300), st.sampled_from([2048, 2500]))
_decodes = st.tuples(_histories, st.just(1))
#: The (cached, new) tokens of each sequence. Long histories in many sequences are a shared prefix.
steps = st.one_of(
    st.lists(st.tuples(st.just(0), _new), min_size=1, max_size=3),
    st.lists(st.tuples(_histories, _new), min_size=1, max_size=1),
    st.builds(lambda one, count: [one] * count, _decodes, st.sampled_from([1, 7, 256, 300])),
    st.lists(st.one_of(_decodes, st.tuples(_histories, _new)), min_size=2, max_size=4),
)


def paged_step(model, lengths, block_size, widths, dtype, static=False):
    """Returns a batch and a cache for each width. They fill the card, and the table fits any context."""
    blocks = CACHE_BYTES // (model.layers * block_size * sum(map(torch.Size.numel, widths)) * dtype.itemsize)
    new, totals = [new for _, new in lengths], [min(sum(pair), blocks * block_size) for pair in lengths]
    table = meta(len(lengths), MAX_CONTEXT // block_size + 1, dtype=torch.int32)
    batch = Batch(new, totals, table, meta(sum(new), dtype=torch.int32))
    batch.static = static and batch.is_decode and vendor.limits().captures_graphs
    return batch, [meta(blocks, block_size, *width, dtype=dtype) for width in widths]


def attend(card, model, lengths, dtype, block_size, static):
    """Writes the cache and attends, as a layer does. Says whether attention has a kernel."""
    tokens = sum(new for _, new in lengths)
    if model.latent:
        sizes = dict(zip(("latent_dim", "rope_dim"), model.latent, strict=True))
        widths = [torch.Size((1, size)) for size in model.latent]
        batch, caches = paged_step(model, lengths, block_size, widths, dtype, static)
        write = card.build(ops.LatentCacheWrite, ops.LatentCacheSpec(dtype=dtype, **sizes))
        write(*(meta(tokens, *width, dtype=dtype) for width in widths), *caches, batch)
        spec = ops.LatentAttentionSpec(dtype=dtype, heads=model.heads, scale=0.1, **sizes)
        contract, inputs = (
            ops.LatentAttention,
            [meta(tokens, model.heads, n, dtype=dtype) for n in model.latent],
        )
    else:
        sizes = {"kv_heads": model.kv_heads, "head_dim": model.head_dim}
        batch, caches = paged_step(
            model, lengths, block_size, [torch.Size(sizes.values())] * 2, dtype, static
        )
        heads = model.heads, model.kv_heads, model.kv_heads
        inputs = meta(tokens, sum(heads), model.head_dim, dtype=dtype).split(heads, 1)
        card.build(ops.CacheWrite, ops.CacheSpec(dtype=dtype, **sizes))(*inputs[1:], *caches, batch)
        options = {"sliding_window": model.window, "soft_cap": model.soft_cap}
        contract = ops.PagedAttention
        spec = ops.AttentionSpec(dtype=dtype, heads=model.heads, scale=0.1, **sizes, **options)
    kernel = card.build(contract, spec)
    if kernel is None:
        return False
    if batch.static:
        # A capture adds this to the fused op's arguments.
        card.added = {"workspace": meta(1, dtype=torch.uint8)}
    with pytest.MonkeyPatch.context() as patch:
        # Only the kernel is on trial, and the reference is slow at these sizes even on meta tensors.
        patch.setattr(contract, "__call__", lambda self, query, *_: query)
        assert kernel(*inputs, *caches, batch).shape == inputs[0].shape
    return True


@every_card
@examples
@given(model=st.sampled_from(SHARES), lengths=steps, static=st.booleans(), data=st.data())
def test_a_layer(chip, cann, model, lengths, static, data):
    with on_card(chip, cann, **RESULTS) as card:
        dtype = data.draw(st.sampled_from(card.dtypes))
        block_size = data.draw(st.sampled_from(vendor.limits().block_sizes))
        has_kernel = attend(card, model, lengths, dtype, block_size, static)
    if chip == "310P":
        assert set(card.fallbacks) <= {"a context of more than 65536 tokens"}
    elif model.name.startswith(ALWAYS_FUSED) or block_size == 128:
        assert not card.fallbacks
        assert has_kernel or model.soft_cap or model.heads > 64 * model.kv_heads


@every_card
def test_every_model_decodes_in_one_call_beyond_its_window(chip, cann):
    for model in (share for share in SHARES if share.name.endswith("/1")):
        with on_card(chip, cann, **RESULTS) as card:
            has_kernel = attend(card, model, [(9000, 1)] * 64, card.dtypes[-1], 128, static=True)
        assert not card.fallbacks, model.name
        assert sum(map(card.calls.count, RESULTS)) == has_kernel, model.name
        assert has_kernel or chip == "310P" or model.name.startswith(("Gemma-2", "Falcon")), model.name


@every_card
@examples
@given(
    heads=st.sampled_from([2, 16, 25]),
    size=st.sampled_from([64, 72, 80, 104, 128]),
    runs=st.lists(
        st.tuples(st.sampled_from([1, 16, 64, 1025, 16384]), st.sampled_from([1, 200])), max_size=3
    ),
    data=st.data(),
)
def test_a_vision_tower(chip, cann, heads, size, runs, data):
    lengths = [length for length, count in runs for _ in range(count if length < 16384 else 1)]
    with on_card(chip, cann, **RESULTS) as card:
        dtype = data.draw(st.sampled_from(card.dtypes))
        spec = ops.VisionAttentionSpec(dtype=dtype, heads=heads, head_dim=size, scale=0.1)
        kernel, x = card.build(ops.VisionAttention, spec), meta(sum(lengths), heads, size, dtype=dtype)
        assert kernel(x, x, x, lengths).shape == x.shape
    assert not card.fallbacks
