"""At real models' sizes and on every card, each call of the kernels other than attention's is legal."""

from itertools import product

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
    "npu_quant_grouped_matmul_dequant": lambda x, weight_scale, **others: x.new_empty(
        len(x), weight_scale.shape[1]
    ),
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


#: The quantised ops that a chip may have, with group sizes that checkpoints use.
FORMATS = [
    (ops.W8A8Linear, None),
    (ops.StaticW8A8Linear, None),
    (ops.W4A8Linear, None),
    (ops.W4A8Linear, 256),
    (ops.W4A16Linear, 32),
    (ops.W4A16Linear, 128),
    (ops.W8A16Linear, None),
    (ops.W8A16Linear, 128),
]


def unpacked(contract, dtype, inputs, outputs, group, *experts):
    """Returns the arguments of `prepare`."""
    rows, groups = (*experts, outputs), inputs // (group or inputs)
    if contract in (ops.W8A8Linear, ops.StaticW8A8Linear):
        of_inputs = [meta(*experts, 1, dtype=torch.float32)] * 2 * (contract is ops.StaticW8A8Linear)
        return meta(*rows, inputs, dtype=torch.int8), meta(*rows, dtype=torch.float32), *of_inputs
    weight = meta(*rows, inputs, dtype=torch.uint8)
    if contract is ops.W4A8Linear:
        return weight, meta(*rows, groups, dtype=torch.float32)
    return weight, meta(*rows, groups, dtype=torch.uint8), meta(*rows, groups, dtype=dtype)


@every_card
@examples
@given(model=st.sampled_from(SHARES), tokens=token_counts.filter(bool), data=st.data())
def test_quantised_products(chip, cann, model, tokens, data):
    with on_card(chip, cann, **RESULTS) as card:
        dtype = data.draw(st.sampled_from(card.dtypes))
        sizes = [(model.hidden, 2 * model.intermediate), (model.intermediate, model.hidden)]
        for (contract, group), (inputs, outputs) in product(FORMATS, sizes):
            if inputs % (group or 1):
                continue
            kernel = card.build(contract, contract.spec_for(dtype, inputs, outputs, group))
            is_lacked = chip == "310P" and contract is not ops.StaticW8A8Linear
            if is_lacked and contract is ops.W8A8Linear:
                is_lacked = cann == "8.3" or bool(inputs % 16 or outputs % 16)
            is_too_large = outputs > 65535 or (contract is ops.W4A8Linear and inputs > 18432)
            assert bool(kernel) != (is_lacked or is_too_large)
            if kernel:
                packed = kernel.prepare(*unpacked(contract, dtype, inputs, outputs, group))
                kernel(meta(tokens, inputs, dtype=dtype), packed, meta(outputs, dtype=dtype))
    assert not card.fallbacks


def run_quantised_experts(card, model, dtype, tokens, ranks):
    held, hidden, inner = model.experts // ranks, model.hidden, model.intermediate
    sizes = {"experts": model.experts, "hidden_size": hidden, "intermediate_size": inner, "local": (0, held)}
    choices = [meta(tokens, model.top_k, dtype=each) for each in (torch.float32, torch.int32)]
    for contract, group in FORMATS:
        if hidden % (group or 1) or inner % (group or 1):
            continue
        spec = ops.QuantisedExpertsSpec(dtype=dtype, projection=contract.name, group_size=group, **sizes)
        experts = card.build(ops.QuantisedExperts, spec)
        if card.card.chip == "310P":
            assert bool(experts) == (
                contract is ops.W8A8Linear and card.card.cann >= (8, 5) and not inner % 16
            )
        else:
            assert bool(experts) != ((contract, group) == (ops.W8A16Linear, 128))
        if experts:
            packed = [
                experts.prepare(*unpacked(contract, dtype, *widths, group, held))
                for widths in [(hidden, 2 * inner), (inner, hidden)]
            ]
            card.calls.clear()
            experts(meta(tokens, hidden, dtype=dtype), *choices, *packed)
            assert sum("grouped_matmul" in call for call in card.calls) == 2 and not card.fallbacks


@every_card
@examples
@given(
    model=st.sampled_from(MIXTURES),
    tokens=token_counts.filter(bool),
    ranks=st.sampled_from([1, 2, 8]),
    data=st.data(),
)
def test_quantised_mixtures(chip, cann, model, tokens, ranks, data):
    with on_card(chip, cann, **RESULTS) as card:
        run_quantised_experts(card, model, data.draw(st.sampled_from(card.dtypes)), tokens, ranks)


@every_card
def test_the_most_served_quantised_mixtures_on_any_number_of_ranks(chip, cann):
    shares = [s for s in MIXTURES if s.name.startswith(("DeepSeek-V3", "Qwen3-30B-A3B", "Kimi-K2"))]
    assert len(shares) == 3 * 5
    with on_card(chip, cann, **RESULTS) as card:
        for share in shares:
            run_quantised_experts(card, share, card.dtypes[0], 16, 1)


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
