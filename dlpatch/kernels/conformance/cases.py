"""The calls that `dlpatch verify` makes. Each op's first case is an ordinary one, and is also timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, product
from typing import Any

import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Spec
from dlpatch.kernels.ops.activation import Activation

Cases = Iterator[tuple[Spec, dict[str, Any], str]]

_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh")
# (history, new) tokens of each sequence.
_STEPS = {
    "decode": [(0, 1), (15, 1), (16, 1), (127, 1), (128, 1), (300, 1)],
    "prefill": [(0, 37), (0, 1), (0, 130), (0, 16)],
    "prefill over history": [(133, 41)],
    "long prefill": [(0, 290)],
    "prefill beside decode": [(40, 1), (0, 19), (129, 1)],
    "mixed": [(5, 1), (130, 7), (0, 20), (16, 16), (64, 1)],
    "empty": [],
}


def _linear(make: Inputs) -> Cases:
    shapes = [
        ((16,), 512, 1024),
        ((1,), 576, 193),
        ((3,), 1, 1),
        ((1, 7), 67, 33),
        ((131,), 1100, 70),
        ((0,), 64, 32),
    ]
    for (rows, width, out), biased in zip(shapes, cycle((False, True))):
        x = make.normal(*rows, width + 8)[..., 8:] if biased else make.normal(*rows, width)
        arguments = {"x": x, "weight": make.normal(out, width), "bias": make.normal(out) if biased else None}
        yield ops.LinearSpec(dtype=make.dtype, in_features=width, out_features=out), arguments, f"{rows} rows"


def _w8a8_linear(make: Inputs) -> Cases:
    shapes = [((16,), 512, 256), ((1,), 576, 193), ((1, 7), 67, 33), ((70,), 1152, 64), ((0,), 64, 32)]
    for (rows, width, out), biased in zip(shapes, cycle((False, True))):
        x = make.normal(*rows, width)
        x[..., 2:3, :] = 0
        weight = make.integers(-128, 127, out, width, dtype=torch.int8)
        packed = weight, make.normal(out, scale=0.002, dtype=torch.float32).abs() + 0.001
        arguments = {"x": x, "packed": packed, "bias": make.normal(out) if biased else None}
        yield ops.LinearSpec(dtype=make.dtype, in_features=width, out_features=out), arguments, f"{rows} rows"


def _w4a16_linear(make: Inputs) -> Cases:
    shapes = [((16,), 512, 256, 128), ((1,), 576, 200, 64), ((1, 7), 96, 33, 32), ((70,), 128, 64, 128)]
    for (rows, width, out, group), biased in zip([*shapes, ((0,), 64, 32, 32)], cycle((False, True))):
        spec = ops.W4A16Spec(dtype=make.dtype, in_features=width, out_features=out, group_size=group)
        weight, zeros = (make.integers(0, 15, out, n, dtype=torch.uint8) for n in (width, width // group))
        packed = weight, zeros, make.normal(out, width // group, scale=0.02).abs() + 0.01
        x = make.normal(*rows, width)
        yield spec, {"x": x, "packed": packed, "bias": make.normal(out) if biased else None}, f"{rows} rows"


def _norm(make: Inputs, *names: str) -> Cases:
    # The small values let eps count, and the large ones overflow a sum of squares in float16.
    shapes = [((16, 1024), 1.0), ((1, 576), 0.002), ((1, 5, 67), 300.0), ((3, 4, 128), 1.0), ((0, 64), 1.0)]
    for ((*rows, size), scale), spare in zip(shapes, cycle((0, 16))):
        arguments = {name: make.normal(*rows, size + spare, scale=scale)[..., spare:] for name in names}
        spec = ops.NormSpec(dtype=make.dtype, size=size, eps=1e-5)
        yield spec, {**arguments, "weight": make.normal(size)}, f"{rows} rows"


def _gated_activation(make: Inputs) -> Cases:
    for activation, (*rows, size) in product(_ACTIVATIONS, [(16, 1536), (1, 5, 67), (1, 1), (0, 64)]):
        spec = ops.ActivationSpec(dtype=make.dtype, size=size, activation=activation)
        yield spec, {"x": make.normal(*rows, 2 * size, scale=2)}, f"{rows} rows"


def _turning(make: Inputs, spec: ops.RotarySpec, *rows: int, dtype: torch.dtype) -> dict[str, Any]:
    query, key, _ = make.fused(rows[-1], (6, 2, 2), spec.head_dim)
    angles = make.normal(*rows, spec.rotary_dim // 2, scale=3, dtype=torch.float32)
    cos, sin = torch.cat((angles.cos(), angles.sin()), -1).to(dtype).chunk(2, -1)
    return {"query": query, "key": key, "cos": cos, "sin": sin}


def _rotary(make: Inputs) -> Cases:
    shapes = [(16, 128, 128), (1, 64, 64), (7, 128, 64), (5, 80, 20), (33, 6, 6), (0, 128, 128)]
    for interleaved, (tokens, dim, turned) in product((False, True), shapes):
        spec = ops.RotarySpec(dtype=make.dtype, head_dim=dim, rotary_dim=turned, interleaved=interleaved)
        for dtype in dict.fromkeys((make.dtype, torch.float32)):
            yield spec, _turning(make, spec, tokens, dtype=dtype), f"{tokens} tokens, {dtype} angles"


def _multimodal_rotary(make: Inputs) -> Cases:
    for tokens, dim, sections in [(16, 128, (16, 24, 24)), (1, 64, (8, 12, 12)), (9, 32, (2, 3, 3))]:
        spec = ops.MultimodalRotarySpec(
            dtype=make.dtype, head_dim=dim, rotary_dim=2 * sum(sections), sections=sections
        )
        yield spec, _turning(make, spec, 3, tokens, dtype=make.dtype), f"{tokens} tokens"


def _batches(make: Inputs, turn: int) -> Iterator[tuple[ops.Batch, int, str]]:
    """Every kind of step that the limits allow. `turn` varies which block size meets which."""
    sizes = make.limits.block_sizes or (16, 1, 128, 5)
    for index, (kind, lengths) in enumerate(_STEPS.items(), turn):
        size = sizes[index % len(sizes)]
        batch = make.batch(lengths, size)
        if not (batch.mixes_cached_prefill and make.limits.cached_prefill_runs_alone):
            yield batch, size, f"{kind}, blocks of {size}"


def _cache_write(make: Inputs) -> Cases:
    for turn, (heads, dim) in enumerate([(2, 128), (3, 64), (1, 20)]):
        for batch, size, label in _batches(make, turn):
            _, key, value = make.fused(len(batch.slots), (2, heads, heads), dim)
            caches = {name: make.cache(batch, size, heads, dim) for name in ops.CacheWrite.caches}
            spec = ops.CacheSpec(dtype=make.dtype, kv_heads=heads, head_dim=dim)
            yield spec, {"key": key, "value": value, **caches, "batch": batch}, label


def _paged_attention(make: Inputs) -> Cases:
    plain = ops.AttentionSpec(dtype=make.dtype, heads=8, kv_heads=2, head_dim=128, scale=0.15)
    narrow = replace(plain, heads=2, kv_heads=1)
    specs = [
        plain,
        replace(plain, heads=9, kv_heads=3, head_dim=64),
        replace(plain, heads=2, kv_heads=2, head_dim=20),
        replace(narrow, sliding_window=24),
        replace(narrow, soft_cap=2.0),
    ]
    for turn, spec in enumerate(specs):
        for batch, size, label in _batches(make, turn):
            heads, dim = spec.kv_heads, spec.head_dim
            query, key, value = make.fused(len(batch.slots), (spec.heads, heads, heads), dim)
            caches = {
                "key_cache": make.cache(batch, size, heads, dim, key),
                "value_cache": make.cache(batch, size, heads, dim, value),
            }
            yield spec, {"query": query, "key": key, "value": value, **caches, "batch": batch}, label


def _latent_steps(make: Inputs, heads: int, *names: str) -> Iterator[tuple[int, int, dict[str, Any], str]]:
    for turn, dims in enumerate([(512, 64), (32, 16)]):
        for batch, size, label in _batches(make, turn):
            rows = (len(batch.slots), heads) if heads else (len(batch.slots),)
            arguments = dict(
                zip(names, make.normal(*rows, sum(dims)).split_with_sizes(dims, -1), strict=True)
            )
            latent, rope = (make.cache(batch, size, 1, dim) for dim in dims)
            yield *dims, {**arguments, "latent_cache": latent, "rope_cache": rope, "batch": batch}, label


def _latent_cache_write(make: Inputs) -> Cases:
    for latent, rope, arguments, label in _latent_steps(make, 0, "latent", "rope"):
        yield ops.LatentCacheSpec(dtype=make.dtype, latent_dim=latent, rope_dim=rope), arguments, label


def _latent_attention(make: Inputs) -> Cases:
    for latent, rope, arguments, label in _latent_steps(make, 2, "query_latent", "query_rope"):
        spec = ops.LatentAttentionSpec(
            dtype=make.dtype, heads=2, latent_dim=latent, rope_dim=rope, scale=0.07
        )
        yield spec, arguments, label


def _vision_attention(make: Inputs) -> Cases:
    for dim, lengths in product((128, 80), ([64, 64, 16], [1, 270, 7])):
        query, key, value = make.fused(sum(lengths), (3, 3, 3), dim)
        spec = ops.VisionAttentionSpec(dtype=make.dtype, heads=3, head_dim=dim, scale=0.15)
        yield spec, {"query": query, "key": key, "value": value, "lengths": lengths}, f"runs of {lengths}"


def _moe_routing(make: Inputs) -> Cases:
    plain = ops.RoutingSpec(dtype=make.dtype, experts=64, top_k=6)
    grouped = replace(plain, groups=8, top_groups=3, scale=2.5)
    biased = replace(grouped, scoring="sigmoid", biased=True, renormalize=True)
    specs = [plain, replace(plain, experts=7, top_k=2, renormalize=True), grouped, biased]
    specs += [replace(biased, renormalize=False), replace(biased, groups=1, top_groups=1)]
    for spec, (tokens, dtype) in product(specs, [(16, make.dtype), (1, torch.float32), (0, make.dtype)]):
        # Distinct in every dtype, so that there is one right choice.
        logits = (make.shuffled(tokens, spec.experts) / 16 - 2).to(dtype)
        bias = make.normal(spec.experts, scale=0.3, dtype=torch.float32) if spec.biased else None
        yield spec, {"logits": logits, "bias": bias}, f"{tokens} tokens"


def _experts(make: Inputs) -> Cases:
    plain = ops.ExpertsSpec(dtype=make.dtype, experts=8, hidden_size=128, intermediate_size=96)
    odd = replace(plain, hidden_size=36, intermediate_size=21, activation="gelu_tanh")
    for spec, tokens in product([plain, replace(plain, local=(2, 5)), odd], (16, 1, 67, 0)):
        held, hidden, inner = len(spec.held), spec.hidden_size, spec.intermediate_size
        arguments = {
            "x": make.normal(tokens, hidden),
            "weights": make.normal(tokens, 3, dtype=torch.float32).sigmoid(),
            "ids": make.shuffled(tokens, spec.experts)[:, :3].int(),
            "gate_up": make.normal(held, 2 * inner, hidden, scale=0.1),
            "down": make.normal(held, hidden, inner, scale=0.1),
        }
        yield spec, arguments, f"{tokens} tokens"


_CASES: dict[type[ops.Op[Any]], Callable[[Inputs], Cases]] = {
    ops.Linear: _linear,
    ops.RmsNorm: lambda make: _norm(make, "x"),
    ops.AddRmsNorm: lambda make: _norm(make, "x", "residual"),
    ops.Rotary: _rotary,
    ops.GatedActivation: _gated_activation,
    ops.CacheWrite: _cache_write,
    ops.PagedAttention: _paged_attention,
    ops.MoeRouting: _moe_routing,
    ops.Experts: _experts,
    ops.LatentCacheWrite: _latent_cache_write,
    ops.LatentAttention: _latent_attention,
    ops.VisionAttention: _vision_attention,
    ops.MultimodalRotary: _multimodal_rotary,
    ops.W8A8Linear: _w8a8_linear,
    ops.W4A16Linear: _w4a16_linear,
}


def cases(contract: type[ops.Op[Any]], dtype: torch.dtype, limits: Limits) -> Iterator[Call]:
    """Calls on the host, the same each time."""
    for spec, arguments, label in _CASES[contract](Inputs(dtype, limits)):
        yield Call(contract, spec, arguments, label)
