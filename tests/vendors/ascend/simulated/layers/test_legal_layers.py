"""At real models' sizes and on every card, these layers make legal calls, and few of them in decode."""

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.vendors.ascend import vendor

from ..legality import every_card, meta, on_card

FUSED = "npu_fused_infer_attention_score"
CONTEXT = 32768
#: The (cached, new) tokens of each sequence.
DECODE, PREFILL = [(CONTEXT - 1, 1)] * 64, [(CONTEXT - 8192, 8192)]
#: Key heads, value heads, and whether the decay is by channel.
DELTAS = {"Qwen3.5-27B": (16, 48, False), "Qwen3.5-397B": (16, 64, False), "Kimi-Linear": (32, 32, True)}
#: The heads of attention, and those of the indexer.
SPARSE = {"DeepSeek-V3.2": (128, 64), "GLM-5": (64, 32)}


def _attention(query, input_layout, num_heads, **_):
    sums = (len(query), num_heads, 1) if input_layout == "TND" else (len(query), num_heads, query.shape[1], 1)
    return torch.empty_like(query), meta(*sums, dtype=torch.float32)


RESULTS = {
    FUSED: _attention,
    f"{FUSED}_v2": lambda query, **_: (torch.empty_like(query), query.new_empty(0)),
    "npu_recurrent_gated_delta_rule": lambda value, **_: torch.empty_like(value),
    "npu_chunk_gated_delta_rule": lambda value, initial_state, **_: (torch.empty_like(value), initial_state),
    "npu_lightning_indexer": lambda query, sparse_count, **_: (
        [meta(len(query), 1, sparse_count, dtype=torch.int32)] * 2
    ),
    "npu_sparse_flash_attention": lambda query, **_: [torch.empty_like(query)] * 3,
    "npu_clipped_swiglu": lambda x, **_: x.new_empty(len(x), x.shape[1] // 2),
    "npu_format_cast_": lambda input, **_: input,
    "get_npu_format": lambda input: 2,
}


def step(card, lengths):
    """Returns a batch, which for a decode is a graph's, and its number of tokens."""
    new, table = [new for _, new in lengths], meta(len(lengths), CONTEXT // 128, dtype=torch.int32)
    slots = meta(len(lengths), dtype=torch.int32)
    batch = ops.Batch(
        new,
        list(map(sum, lengths)),
        table,
        meta(sum(new), dtype=torch.int32),
        state_reads=slots,
        state_writes=slots,
    )
    batch.static = batch.is_decode and vendor.limits().captures_graphs
    card.added = {"workspace": meta(1, dtype=torch.uint8)} if batch.static else {}
    return batch, sum(new)


def ops_of(card, kernel, *arguments):
    """Returns the device's ops for a layer after the first, which derives what they all share."""
    kernel(*arguments)
    card.calls.clear()
    kernel(*arguments)
    return [name for name in card.calls if name != "aten._unsafe_view"]


def delta_ops(card, model, ranks, lengths, **options):
    (key_heads, heads, by_channel), dtype = DELTAS[model], card.dtypes[0]
    key_heads, heads, (batch, tokens) = key_heads // ranks, heads // ranks, step(card, lengths)
    sizes = {"key_heads": key_heads, "value_heads": heads, "key_dim": 128, "value_dim": 128}
    spec = ops.GatedDeltaSpec(dtype=dtype, decay_by_channel=by_channel, **sizes, **options)
    gates = (heads, 128) if by_channel else (heads,)
    rows = meta(tokens, 2 * key_heads + heads, 128, dtype=dtype).split([key_heads, key_heads, heads], 1)
    rows += meta(tokens, *gates, dtype=dtype), meta(tokens, heads, dtype=dtype)
    weights = meta(heads, dtype=torch.float32), meta(*gates, dtype=torch.float32)
    state = meta(8, *spec.state_shape, dtype=spec.state_dtype)
    return ops_of(card, card.build(ops.GatedDelta, spec), *rows, *weights, state, batch)


@every_card
@pytest.mark.parametrize(("model", "ranks"), [("Qwen3.5-27B", 1), ("Qwen3.5-397B", 16), ("Kimi-Linear", 4)])
def test_a_delta_layer_decodes_in_few_ops(chip, cann, model, ranks):
    with on_card(chip, cann, **RESULTS) as card:
        is_fused = chip != "310P" and card.card.cann >= ((9, 0) if DELTAS[model][2] else (8, 5))
        for chain in (1, 4):
            found = delta_ops(card, model, ranks, DECODE, float32_state=False, chain=chain)
            assert found.count("npu_recurrent_gated_delta_rule") == is_fused
            assert len(found) <= 14 or not is_fused, found
        assert len(found := delta_ops(card, model, ranks, DECODE)) <= 28, found


@pytest.mark.parametrize("cann", ["9", "9.1"])
def test_a_long_prompt_takes_few_ops_for_each_chunk(cann):
    with on_card("A2", cann, **RESULTS) as card:
        found = delta_ops(card, "Qwen3.5-397B", 1, [(0, CONTEXT if cann == "9.1" else 4096)])
    assert found.count("npu_chunk_gated_delta_rule") == (cann == "9.1")
    assert len(found) <= (16 if cann == "9.1" else 8 * 4096 // 64), len(found)


@every_card
def test_the_convolution_and_the_norm_decode_in_few_ops(chip, cann):
    with on_card(chip, cann, **RESULTS) as card:
        dtype, (batch, tokens) = card.dtypes[0], step(card, DECODE)
        conv = card.build(ops.CausalConv1d, ops.ConvSpec(dtype=dtype, channels=12288, width=4))
        x, weight, state = (
            meta(*shape, dtype=dtype) for shape in [(tokens, 12288), (12288, 4), (8, 3, 12288)]
        )
        assert len(found := ops_of(card, conv, x, weight, None, state, batch)) <= 9, found
        norm = card.build(ops.GatedRmsNorm, ops.GatedNormSpec(dtype=dtype, size=128, eps=1e-6))
        x = meta(tokens, 64, 128, dtype=dtype)
        assert ops_of(card, norm, x, x, meta(128, dtype=dtype)) == ["npu_rms_norm", "aten.silu", "aten.mul"]


@every_card
def test_sparse_attention(chip, cann):
    with on_card(chip, cann, **RESULTS) as card:
        dtype = card.dtypes[0]
        latents, ropes, keys = (meta(6000, 128, 1, size, dtype=dtype) for size in (512, 64, 128))
        for (heads, index_heads), ranks, lengths in zip(
            [*SPARSE.values()] * 2, (1, 8, 16, 32), (DECODE, PREFILL, PREFILL, DECODE), strict=True
        ):
            spec = ops.SparseLatentAttentionSpec(
                dtype=dtype, heads=heads // ranks, latent_dim=512, rope_dim=64, scale=0.1, top_k=2048
            )
            attend, (batch, tokens) = card.build(ops.SparseLatentAttention, spec), step(card, lengths)
            assert bool(attend) == (chip != "310P" and cann != "8.3")
            if attend:
                choose = card.build(
                    ops.IndexTopK, ops.IndexSpec(dtype=dtype, heads=index_heads, head_dim=128, top_k=2048)
                )
                query = meta(tokens, index_heads, 128, dtype=dtype)
                queries = [meta(tokens, spec.heads, size, dtype=dtype) for size in (512, 64)]
                attend(*queries, latents, ropes, choose(query, query[..., 0].float(), keys, batch), batch)
                assert card.calls[-2:] == ["npu_lightning_indexer", "npu_sparse_flash_attention"]
    assert not card.fallbacks


@every_card
@pytest.mark.parametrize("ranks", [1, 8])
def test_attention_of_gpt_oss_qwen3_5_bloom_and_llama_4(chip, cann, ranks):
    with on_card(chip, cann, **RESULTS) as card:
        dtype = card.dtypes[0]
        for contract, heads, kv_heads, size, options in [
            (ops.SinkAttention, 64, 8, 64, {"sliding_window": 128}),
            (ops.SinkAttention, 64, 8, 64, {}),
            (ops.PagedAttention, 32, 2, 256, {}),
            (ops.AlibiAttention, 32, 32, 128, {}),
            (ops.ChunkedAttention, 40, 8, 128, {"chunk_size": 8192}),
        ]:
            sizes = {"heads": heads // ranks, "kv_heads": max(1, kv_heads // ranks), "head_dim": size}
            spec_class = ops.ChunkedAttentionSpec if "chunk_size" in options else ops.AttentionSpec
            spec = spec_class(dtype=dtype, scale=0.1, **sizes, **options)
            kernel, cache = card.build(contract, spec), meta(6000, 128, spec.kv_heads, size, dtype=dtype)
            assert bool(kernel) == (chip != "310P")
            by_head = [meta(spec.heads, dtype=torch.float32)] * (
                contract in (ops.SinkAttention, ops.AlibiAttention)
            )
            for lengths in (DECODE, [(CONTEXT - 9000, 1000)]) if kernel else ():
                batch, tokens = step(card, lengths)
                query, key = (meta(tokens, n, size, dtype=dtype) for n in (spec.heads, spec.kv_heads))
                card.calls.clear()
                assert kernel(query, key, key, cache, cache, *by_head, batch).shape == query.shape
                assert sum(name.startswith(FUSED) for name in card.calls) == 1 or not batch.is_decode
    assert not card.fallbacks


@every_card
@pytest.mark.parametrize(("inner", "held", "tokens"), [(2880, 128, 8192), (2880, 16, 1), (736, 128, 64)])
def test_the_experts_of_gpt_oss(chip, cann, inner, held, tokens):
    with on_card(chip, cann, **RESULTS) as card:
        dtype = card.dtypes[0]
        sizes = {"experts": 128, "hidden_size": 2880, "intermediate_size": inner, "local": (0, held)}
        spec = ops.ClampedExpertsSpec(dtype=dtype, limit=7.0, alpha=1.702, beta=1.0, biased=True, **sizes)
        choices = [meta(tokens, 4, dtype=each) for each in (torch.float32, torch.int32)]
        shapes = (2 * inner, 2880), (2880, inner), (2 * inner,), (2880,)
        weights = [meta(held, *shape, dtype=dtype) for shape in shapes]
        card.build(ops.ClampedExperts, spec)(meta(tokens, 2880, dtype=dtype), *choices, *weights)
    assert card.calls.count("npu_grouped_matmul") == 2 and not card.fallbacks
