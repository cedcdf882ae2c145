"""The reference against slow, literal float64 formulas, on the cases that kernels are held to."""

import math

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels import state
from dlpatch.kernels.conformance.call import cases, difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits


def linear(spec, x, weight, bias):
    return [x @ weight.T + (0 if bias is None else bias)]


def w8a8_linear(spec, x, packed, bias):
    step = (x.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-300)
    return linear(spec, (x / step).round() * step, packed[0].double() * packed[1][:, None], bias)


def w4a16_linear(spec, x, packed, bias):
    weight, zeros, scales = (part.double() for part in packed)
    group = torch.arange(spec.in_features) // spec.group_size
    return linear(spec, x, (weight - zeros[:, group]) * scales[:, group], bias)


def by_group(spec, table):
    return table.double()[:, torch.arange(spec.in_features) // spec.group_size]


def static_w8a8_linear(spec, x, packed, bias):
    weight, scale, step, zero = (part.double() for part in packed)
    rounded = ((x.float() / step.float()).round().double() + zero).clamp(-128, 127)
    return linear(spec, (rounded - zero) * step, weight * scale[:, None], bias)


def w4a8_linear(spec, x, packed, bias):
    weight = (packed[0].double() - 8) * by_group(spec, packed[1])
    return w8a8_linear(spec, x, (weight, torch.ones(1)), bias)


w8a16_linear = w4a16_linear


def small_float(codes, exponent_bits, fraction_bits):
    sign, rest = codes >> exponent_bits + fraction_bits, codes.long() % 2 ** (exponent_bits + fraction_bits)
    exponent, fraction = rest >> fraction_bits, rest % 2**fraction_bits / 2**fraction_bits
    size = ((exponent > 0) + fraction) * 2.0 ** (exponent.clamp_min(1) - 2 ** (exponent_bits - 1) + 1)
    return size.double() * (1 - 2 * sign.double())


def fp8_linear(spec, x, packed, bias):
    return linear(spec, x, small_float(packed[0], 4, 3) * by_group(spec, packed[1]), bias)


def fp4_linear(spec, x, packed, bias):
    return linear(spec, x, small_float(packed[0], 2, 1) * by_group(spec, packed[1]), bias)


def quantised_experts(spec, x, weights, ids, gate_up, down):
    def project(tokens, stack, index):
        own = ops.CONTRACTS[spec.projection].spec_for(spec.dtype, tokens.shape[1], 1, spec.group_size)
        return FORMULAS[spec.projection](own, tokens, [part[index] for part in stack], None)[0]

    result = torch.zeros_like(x)
    for index, expert in enumerate(spec.held):
        (inner,) = gated_activation(spec, project(x, gate_up, index))
        result += (weights * (ids == expert)).sum(1, keepdim=True) * project(inner, down, index)
    return [result]


def rms_norm(spec, x, weight):
    return [torch.nn.functional.rms_norm(x, [spec.size], weight, spec.eps)]


def add_rms_norm(spec, x, residual, weight):
    return [*rms_norm(spec, x + residual, weight), x + residual]


def lora(spec, x, down, up, adapters):
    rows = [
        up[i] @ (down[i] @ row) if i >= 0 else 0 * up[0, :, 0] for row, i in zip(x, adapters, strict=True)
    ]
    return [torch.stack(rows) if rows else x.new_zeros(0, spec.out_features)]


def gated_activation(spec, x):
    size = x.shape[-1] // 2
    g = x[..., :size]
    share = {
        "silu": 1 / (1 + torch.exp(-g)),
        "gelu": (1 + torch.erf(g / math.sqrt(2))) / 2,
        "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
    }[spec.activation]
    return [g * share * x[..., size:]]


def rotary(spec, query, key, cos, sin):
    results = [query.clone(), key.clone()]
    for x in results:
        for pair in range(spec.rotary_dim // 2):
            i, j = (2 * pair, 2 * pair + 1) if spec.interleaved else (pair, pair + spec.rotary_dim // 2)
            rotated = torch.complex(x[..., i], x[..., j]) * torch.complex(cos, sin)[:, pair, None]
            x[..., i], x[..., j] = rotated.real, rotated.imag
    return results


def multimodal_rotary(spec, query, key, cos, sin):
    axes = [axis for axis, count in enumerate(spec.sections) for _ in range(count)]
    cos, sin = (torch.stack([x[axis, :, pair] for pair, axis in enumerate(axes)], -1) for x in (cos, sin))
    return rotary(spec, query, key, cos, sin)


def causal(query, key_cache, value_cache, batch, scale, window=None, cap=None, chunk=None):
    size, group = key_cache.shape[1], query.shape[1] // key_cache.shape[2]
    result = query.new_zeros(*query.shape[:2], value_cache.shape[-1])
    row = 0
    for table, new, total in zip(batch.block_table.tolist(), batch.query_lens, batch.kv_lens, strict=True):
        keys, values = (
            torch.stack([c[table[p // size], p % size] for p in range(total)]).repeat_interleave(group, 1)
            for c in (key_cache, value_cache)
        )
        for position in range(total - new, total):
            first = position - position % chunk if chunk else max(0, position + 1 - (window or total))
            visible = slice(first, position + 1)
            scores = (keys[visible] * query[row]).sum(-1) * scale
            scores = torch.tanh(scores / cap) * cap if cap else scores
            result[row] = (scores.softmax(0)[..., None] * values[visible]).sum(0)
            row += 1
    return result


def paged_attention(spec, query, key, value, key_cache, value_cache, batch):
    result = causal(query, key_cache, value_cache, batch, spec.scale, spec.sliding_window, spec.soft_cap)
    return [result, key_cache, value_cache]


def chunked_attention(spec, query, key, value, key_cache, value_cache, batch):
    return [
        causal(query, key_cache, value_cache, batch, spec.scale, chunk=spec.chunk_size),
        key_cache,
        value_cache,
    ]


def latent_attention(spec, query_latent, query_rope, latent_cache, rope_cache, batch):
    query, keys = torch.cat((query_latent, query_rope), -1), torch.cat((latent_cache, rope_cache), -1)
    return [causal(query, keys, latent_cache, batch, spec.scale), latent_cache, rope_cache]


def cache_write(spec, key, value, key_cache, value_cache, batch):
    for values, target in ((key, key_cache), (value, value_cache)):
        for row, slot in enumerate(batch.slots.tolist()):
            target.flatten(0, 1)[slot] = values[row]
    return [key_cache, value_cache]


def int8_cache_write(spec, key, value, key_cache, value_cache, steps, batch):
    rows = [(x / s + o).round().clamp(-128, 127) for x, s, o in zip((key, value), *steps, strict=True)]
    return cache_write(spec, *rows, key_cache, value_cache, batch)


def int8_latent_cache_write(spec, latent, rope, latent_cache, rope_cache, scale, batch):
    return cache_write(spec, (latent / scale).round().clamp(-128, 127), rope, latent_cache, rope_cache, batch)


def int8_paged_attention(spec, query, key_cache, value_cache, steps, batch):
    caches = [(x.double() - o) * s for x, s, o in zip((key_cache, value_cache), *steps, strict=True)]
    return [paged_attention(spec, query, None, None, *caches, batch)[0], key_cache, value_cache]


def int8_latent_attention(spec, query_latent, query_rope, latent_cache, rope_cache, scale, batch):
    result = latent_attention(spec, query_latent, query_rope, latent_cache * scale, rope_cache, batch)[0]
    return [result, latent_cache, rope_cache]


def vision_attention(spec, query, key, value, lengths):
    image = torch.repeat_interleave(torch.tensor(lengths))
    q, k, v = (x.transpose(0, 1) for x in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return [attend(q, k, v, image[:, None] == image, scale=spec.scale).transpose(0, 1)]


def moe_routing(spec, logits, bias):
    weights, chosen_logits = logits.new_zeros(2, len(logits), spec.top_k)
    size = spec.experts // spec.groups
    for token, row in enumerate(logits):
        scores = row.softmax(0) if spec.scoring == "softmax" else row.sigmoid()
        choice_scores = (scores + (0 if bias is None else bias)).tolist()
        group_scores = [
            sum(sorted(choice_scores[start : start + size])[-2 if spec.biased else -1 :])
            for start in range(0, spec.experts, size)
        ]
        threshold = sorted(group_scores)[-spec.top_groups]
        allowed = [expert for expert in range(spec.experts) if group_scores[expert // size] >= threshold]
        chosen = sorted(sorted(allowed, key=choice_scores.__getitem__)[-spec.top_k :], key=row.__getitem__)
        weights[token] = scores[chosen] / (scores[chosen].sum() if spec.renormalize else 1) * spec.scale
        chosen_logits[token] = row[chosen]
    return [weights, chosen_logits]


def experts(spec, x, weights, ids, gate_up, down):
    result = torch.zeros_like(x)
    first, stop = spec.local or (0, spec.experts)
    for token, row in enumerate(ids.tolist()):
        for weight, expert in zip(weights[token], row, strict=True):
            if first <= expert < stop:
                (inner,) = gated_activation(spec, gate_up[expert - first] @ x[token])
                result[token] += weight * (down[expert - first] @ inner)
    return [result]


def top_k_top_p(spec, logits, top_k, top_p, max_k):
    results = []
    for index, row in enumerate(logits):
        kept = row.sort(descending=True).values[: None if top_k is None else top_k[index]]
        kept = kept[kept.isfinite()]
        if top_p is not None and top_p[index] < 1:
            kept = kept[: int((kept.softmax(0).cumsum(0) < top_p[index]).sum()) + 1]
        results.append((row.clamp(min=kept[-1]) - kept[0]).exp())
    return [torch.stack(results)]


def draw(spec, logits, seeds, positions):
    def mix(word):
        for multiplier in (0x2C9277B5, 0x5BD1E36B):
            word %= 2**32
            word = (word ^ word >> 16) * multiplier % 2**32
        return word ^ word >> 16

    def winner(shares, key, first):
        words = [mix(key ^ mix((first + place) * 0x61C88647)) for place in range(len(shares))]
        return int((shares / torch.tensor([-math.log1p(-(word + 0.5) / 2**32) for word in words])).argmax())

    tokens = []
    for row, seed, position in zip(logits, seeds.tolist(), positions.tolist(), strict=True):
        key, groups = (
            mix(mix(mix(seed) + (seed >> 32) * 0x61C88647) + position * 0x61C88647),
            row.exp().split(256),
        )
        group = winner(torch.stack([members.sum() for members in groups]), key, 256)
        tokens.append(256 * group + winner(groups[group], key, 0))
    return [torch.tensor(tokens)]


FORMULAS = {**globals(), "latent_cache_write": cache_write}


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


@pytest.mark.parametrize("name", ops.CONTRACTS)
def test_reference_equals_the_formula(name):
    contract = ops.CONTRACTS[name]
    calls = list(cases(contract, torch.float32, Limits()))
    assert len(calls) >= 3
    for call in calls:
        expected = FORMULAS[name](call.spec, *map(widened, call.arguments.values()))
        expected = [x.float() if x.is_floating_point() else x for x in expected]
        error, problem = difference(call.run(contract(call.spec, Limits())), expected)
        assert error <= call.tolerance, (call.label, call.spec, problem)


@pytest.mark.parametrize(
    ("layout", "offset"),
    [
        ("token_major", lambda token, head, dim: (token * 2 + head) * 32 + dim),
        ("head_major", lambda token, head, dim: (head * 4 + token) * 32 + dim),
        ("nz", lambda token, head, dim: ((head * 32 + dim) // 16 * 4 + token) * 16 + dim % 16),
    ],
)
def test_a_value_lies_where_the_layout_says(layout, offset):
    stored, values = torch.zeros(3, 4, 2, 32), torch.randn(1, 2, 32)
    state.write(stored, values, torch.tensor([2 * 4 + 3], dtype=torch.int32), layout)
    assert stored[2].flatten()[offset(3, 1, 21)] == values[0, 1, 21]
    assert torch.equal(state.read(stored, torch.tensor([[2]]), torch.tensor([[3]]), layout)[0], values)


def test_attention_never_reads_what_a_query_may_not_see():
    make = Inputs(torch.float32, Limits())
    batch = make.batch([(40, 1), (2, 1), (40, 5)], 4)
    spec = ops.AttentionSpec(
        dtype=torch.float32, heads=2, kv_heads=2, head_dim=8, scale=0.3, sliding_window=8
    )
    query, key, value = make.fused(7, (2, 2, 2), 8)
    caches = [make.cache(batch, 4, 2, 8) for _ in range(2)]
    attend = ops.PagedAttention(spec, Limits())
    expected = attend(query, key, value, *caches, batch)

    for stored in caches:
        stored[stored == 100] = torch.nan
    batch.block_table[batch.block_table == 0] = 10**6
    batch.block_table[[0, 2], :8] = -1
    assert torch.equal(attend(query, key, value, *caches, batch), expected)
