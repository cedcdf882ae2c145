"""At real models' sizes and on every card, each call of the kernels other than attention's is legal."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dlpatch.kernels import contracts as ops

from ..legality import every_card, meta, on_card
from ..real_models import MODELS, SHARES, token_counts

examples = settings(max_examples=6, deadline=None, database=None)
MIXTURES = [share for share in SHARES if share.experts]


# torch_npu has no meta kernels for these, or none that takes the call.
RESULTS = {
    "get_npu_format": lambda input: 2,
    "npu_top_k_top_p": lambda logits, **others: logits,
    "npu_format_cast_": lambda input, **others: input,
    "npu_apply_rotary_pos_emb": lambda query, key, **others: (query, key),
}


@every_card
@examples
@given(model=st.sampled_from(SHARES), tokens=token_counts, data=st.data())
def test_norms_and_gates(chip, cann, model, tokens, data):
    with on_card(chip, cann) as card:
        dtype = data.draw(st.sampled_from(card.dtypes))
        for shape in [(tokens, model.hidden), (tokens, model.heads, model.head_dim)]:
            spec, x = ops.NormSpec(dtype=dtype, size=shape[-1], eps=1e-6), meta(*shape, dtype=dtype)
            card.build(ops.RmsNorm, spec)(x, meta(spec.size, dtype=dtype))
            card.build(ops.AddRmsNorm, spec)(x, x, meta(spec.size, dtype=dtype))
        gate = card.build(ops.GatedActivation, ops.ActivationSpec(dtype=dtype, size=model.intermediate))
        assert gate or (chip == "310P" and model.intermediate % 32)
        if gate:
            gate(meta(tokens, 2 * model.intermediate, dtype=dtype))
    fused = [call for call in card.calls if call.startswith("npu_")]
    assert len(fused) == (4 + bool(gate) if tokens else 0) and not card.fallbacks


@every_card
def test_rotary_of_every_model(chip, cann):
    """The limit is on the heads, so no model is left to chance."""
    with on_card(chip, cann, **RESULTS) as card:
        for model in MODELS:
            width, kv_heads = (model.latent[1], 1) if model.latent else (model.head_dim, model.kv_heads)
            for dtype in card.dtypes:
                for rotated, interleaved in [
                    (width, bool(model.latent)),
                    (width // 2, True),
                    (width // 2, False),
                ]:
                    spec = ops.RotarySpec(
                        dtype=dtype, head_dim=width, rotary_dim=rotated, interleaved=interleaved
                    )
                    rotary = card.build(ops.Rotary, spec)
                    assert rotary or (chip == "310P" and rotated != 128), model.name
                    if rotary:
                        query, key = meta(77, model.heads + kv_heads, width, dtype=dtype).split(
                            [model.heads, kv_heads], 1
                        )
                        rotary(query, key, *meta(77, rotated, dtype=dtype).chunk(2, -1))
    assert not card.fallbacks


@every_card
@examples
@given(model=st.sampled_from(MIXTURES), tokens=token_counts, ranks=st.sampled_from([1, 2, 8]), data=st.data())
def test_mixtures(chip, cann, model, tokens, ranks, data):
    with on_card(chip, cann, **RESULTS) as card:
        dtype, (groups, kept) = data.draw(st.sampled_from(card.dtypes)), model.groups
        biased = groups > 1 or data.draw(st.booleans())
        routing = ops.RoutingSpec(
            dtype=dtype,
            experts=model.experts,
            top_k=model.top_k,
            scoring="sigmoid" if biased else "softmax",
            renormalize=data.draw(st.booleans()),
            groups=groups,
            top_groups=kept,
            biased=biased,
        )
        route = card.build(ops.MoeRouting, routing)
        assert route or chip == "310P"
        if route:
            bias = meta(model.experts, dtype=torch.float32) if biased else None
            route(meta(tokens, model.experts, dtype=dtype), bias)
        held, hidden, inner = model.experts // ranks, model.hidden, model.intermediate
        spec = ops.ExpertsSpec(
            dtype=dtype, experts=model.experts, hidden_size=hidden, intermediate_size=inner, local=(0, held)
        )
        experts = card.build(ops.Experts, spec)
        assert experts or (chip == "310P" and inner % 16)
        if experts:
            choices = [meta(tokens, model.top_k, dtype=each) for each in (torch.float32, torch.int32)]
            weights = meta(held, 2 * inner, hidden, dtype=dtype), meta(held, hidden, inner, dtype=dtype)
            experts(meta(tokens, hidden, dtype=dtype), *choices, *weights)
    assert card.calls.count("npu_grouped_matmul") == (2 if experts and tokens else 0) and not card.fallbacks


@every_card
@examples
@given(model=st.sampled_from(SHARES), tokens=token_counts.filter(bool), group=st.sampled_from([32, 128]))
def test_quantised_products(chip, cann, model, tokens, group):
    results = {"npu_convert_weight_to_int4pack": lambda weight, **others: weight[:, ::8].contiguous()}
    with on_card(chip, cann, **RESULTS, **results) as card:
        dtype = card.dtypes[0]
        for inputs, outputs in [(model.hidden, 2 * model.intermediate), (model.intermediate, model.hidden)]:
            sizes = {"dtype": dtype, "in_features": inputs, "out_features": outputs}
            x, bias = meta(tokens, inputs, dtype=dtype), meta(outputs, dtype=dtype)
            product = card.build(ops.W8A8Linear, ops.LinearSpec(**sizes))
            assert product or chip == "310P" or outputs > 65535
            if product:
                weight = meta(outputs, inputs, dtype=torch.int8)
                product(x, product.prepare(weight, meta(outputs, dtype=torch.float32)), bias)
            product = inputs % group == 0 and card.build(
                ops.W4A16Linear, ops.W4A16Spec(group_size=group, **sizes)
            )
            if product:
                weight, zeros = (meta(outputs, n, dtype=torch.uint8) for n in (inputs, inputs // group))
                product(x, product.prepare(weight, zeros, meta(*zeros.shape, dtype=dtype)), bias)
    assert not card.fallbacks


@every_card
@pytest.mark.parametrize("rows", [1, 256])
def test_sampling(chip, cann, rows):
    with on_card(chip, cann, **RESULTS) as card:
        for width in {model.vocabulary for model in MODELS}:
            keep = card.build(ops.TopKTopP, ops.SamplingSpec(dtype=card.dtypes[0], vocabulary=width))
            assert bool(keep) == (chip != "310P")
            if keep:
                logits, top_p = meta(rows, width, dtype=torch.float32), meta(rows, dtype=torch.float32)
                keep(logits, meta(rows, dtype=torch.int32), top_p)
    assert ("npu_top_k_top_p" in card.calls) == (chip != "310P")
