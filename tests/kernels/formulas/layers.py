"""Linear layers, norms, rotary embeddings and experts."""

import math

import torch

from dlpatch.kernels import contracts as ops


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


def projected(spec, tokens, stack, index):
    own = ops.CONTRACTS[spec.projection].spec_for(spec.dtype, tokens.shape[1], 1, spec.group_size)
    return globals()[spec.projection](own, tokens, [part[index] for part in stack], None)[0]


def quantised_experts(spec, x, weights, ids, gate_up, down):
    result = torch.zeros_like(x)
    for index, expert in enumerate(spec.held):
        (inner,) = gated_activation(spec, projected(spec, x, gate_up, index))
        result += (weights * (ids == expert)).sum(1, keepdim=True) * projected(spec, inner, down, index)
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


def clamped(spec, x, weights, ids, gate_up_bias, down_bias, project):
    result = torch.zeros_like(x)
    for index, expert in enumerate(spec.held):
        gate, up = (project(x, 0, index) + (gate_up_bias[index] if spec.biased else 0)).chunk(2, -1)
        gate, up = (
            gate.minimum(torch.tensor(spec.limit)),
            up.sign() * up.abs().minimum(torch.tensor(spec.limit)),
        )
        output = project(gate / (1 + torch.exp(-spec.alpha * gate)) * (up + spec.beta), 1, index)
        result += (weights * (ids == expert)).sum(1, keepdim=True) * (
            output + (down_bias[index] if spec.biased else 0)
        )
    return [result]


def clamped_experts(spec, x, weights, ids, gate_up, down, *biases):
    return clamped(
        spec, x, weights, ids, *biases, lambda x, which, index: x @ (gate_up, down)[which][index].T
    )


def quantised_clamped_experts(spec, x, weights, ids, gate_up, down, *biases):
    return clamped(
        spec,
        x,
        weights,
        ids,
        *biases,
        lambda x, which, index: projected(spec, x, (gate_up, down)[which], index),
    )
