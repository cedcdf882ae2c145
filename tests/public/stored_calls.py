"""What fixtures/calls holds. Run as a script, it compares each file in a folder with these values."""

import math
import sys
from pathlib import Path

import torch

from dlpatch.kernels import contracts
from dlpatch.kernels.conformance.saved import load  # The only private name that this folder uses.


def ramp(*shape, start=0, dtype=torch.bfloat16):
    """Sixteenths, which every float dtype holds exactly."""
    return ((whole(*shape, start=start, below=23, dtype=torch.int32) - 11) / 16).to(dtype)


def whole(*shape, below, dtype, start=0):
    return ((torch.arange(math.prod(shape)) * 7 + start) % below).view(shape).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


F32 = torch.float32
BATCH = contracts.Batch(
    query_lens=[2, 1], kv_lens=[2, 5], block_table=ints([[1], [0]]), slots=ints([16, 17, 4])
)
STEP = {
    "key": ramp(3, 1, 16, start=1),
    "value": ramp(3, 1, 16, start=2),
    "key_cache": ramp(2, 16, 1, 16, start=3),
    "value_cache": ramp(2, 16, 1, 16, start=4),
    "batch": BATCH,
}
# Attention finds this step's keys and values in the cache.
WRITTEN = {**STEP, **{name: STEP[f"{name}_cache"].flatten(0, 1)[[16, 17, 4]] for name in ("key", "value")}}
LATENT = {"latent_cache": ramp(2, 16, 1, 16), "rope_cache": ramp(2, 16, 1, 8, start=1), "batch": BATCH}
TURNED = {"query": ramp(3, 2, 16), "key": ramp(3, 1, 16, start=1)}
NORM = {"size": 32, "eps": 1e-6}
LINEAR = {"in_features": 32, "out_features": 16}

# By op: the spec's class, its fields beside dtype (bfloat16), and the arguments.
CALLS = {
    "linear": ("LinearSpec", LINEAR, {"x": ramp(3, 48)[:, :32], "weight": ramp(16, 32), "bias": ramp(16)}),
    "rms_norm": ("NormSpec", NORM, {"x": ramp(3, 32), "weight": ramp(32)}),
    "add_rms_norm": (
        "NormSpec",
        NORM,
        {"x": ramp(3, 32), "residual": ramp(3, 32, start=1), "weight": ramp(32)},
    ),
    "rotary": (
        "RotarySpec",
        {"head_dim": 16, "rotary_dim": 8, "interleaved": True},
        {**TURNED, "cos": ramp(3, 4, dtype=F32), "sin": ramp(3, 4, start=1, dtype=F32)},
    ),
    "multimodal_rotary": (
        "MultimodalRotarySpec",
        {"head_dim": 16, "rotary_dim": 16, "interleaved": False, "sections": (2, 3, 3)},
        {**TURNED, "cos": ramp(3, 3, 8), "sin": ramp(3, 3, 8, start=1)},
    ),
    "gated_activation": ("ActivationSpec", {"size": 16, "activation": "gelu_tanh"}, {"x": ramp(3, 32)}),
    "cache_write": ("CacheSpec", {"kv_heads": 1, "head_dim": 16}, STEP),
    "paged_attention": (
        "AttentionSpec",
        {"heads": 2, "scale": 0.25, "kv_heads": 1, "head_dim": 16, "sliding_window": 4, "soft_cap": 30.0},
        {"query": ramp(3, 4, 16)[:, :2], **WRITTEN},
    ),
    "latent_cache_write": (
        "LatentCacheSpec",
        {"latent_dim": 16, "rope_dim": 8},
        {"latent": ramp(3, 16, start=2), "rope": ramp(3, 8, start=3), **LATENT},
    ),
    "latent_attention": (
        "LatentAttentionSpec",
        {"heads": 2, "scale": 0.25, "latent_dim": 16, "rope_dim": 8},
        {"query_latent": ramp(3, 2, 16), "query_rope": ramp(3, 2, 8), **LATENT},
    ),
    "vision_attention": (
        "VisionAttentionSpec",
        {"heads": 1, "scale": 0.25, "head_dim": 16},
        {"query": ramp(3, 1, 16), "key": STEP["key"], "value": STEP["value"], "lengths": [2, 1]},
    ),
    "moe_routing": (
        "RoutingSpec",
        {
            "experts": 8,
            "top_k": 2,
            "scoring": "sigmoid",
            "renormalize": True,
            "scale": 2.5,
            "groups": 2,
            "top_groups": 1,
            "biased": True,
        },
        {"logits": ramp(3, 8, dtype=F32), "bias": ramp(8, start=5, dtype=F32)},
    ),
    "experts": (
        "ExpertsSpec",
        {"experts": 4, "hidden_size": 16, "intermediate_size": 16, "activation": "silu", "local": (1, 3)},
        {
            "x": ramp(3, 16),
            "weights": ramp(3, 2, dtype=F32).abs(),
            "ids": ints([[0, 1], [2, 1], [3, 2]]),
            "gate_up": ramp(2, 32, 16),
            "down": ramp(2, 16, 16),
        },
    ),
    "w8a8_linear": (
        "LinearSpec",
        LINEAR,
        {
            "x": ramp(3, 32),
            "packed": (whole(16, 32, below=101, dtype=torch.int8) - 50, ramp(16, dtype=F32) + 1),
            "bias": None,
        },
    ),
    "w4a16_linear": (
        "W4A16Spec",
        {**LINEAR, "group_size": 32},
        {
            "x": ramp(3, 32),
            "packed": (
                whole(16, 32, below=16, dtype=torch.uint8),
                whole(16, 1, below=16, dtype=torch.uint8),
                ramp(16, 1) + 1,
            ),
            "bias": ramp(16),
        },
    ),
}


def assert_same(got, wanted, where):
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.stride()) == (wanted.dtype, wanted.stride()), where
        assert torch.equal(got, wanted), where
    elif isinstance(wanted, contracts.Batch):
        for name in ("query_lens", "kv_lens", "block_table", "slots"):
            assert_same(getattr(got, name), getattr(wanted, name), f"{where}.{name}")
    elif isinstance(wanted, (tuple, list)):
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{where}.{index}")
    else:
        assert got == wanted, where


def compare(folder):
    assert {path.stem for path in folder.glob("*.safetensors")} == set(CALLS)
    for op, (spec_class, fields, arguments) in CALLS.items():
        call = load(folder / f"{op}.safetensors", "token_major")
        assert (call.contract.name, call.label) == (op, f"layers.0.{op}")
        assert call.spec == getattr(contracts, spec_class)(dtype=torch.bfloat16, **fields), op
        assert list(call.arguments) == list(arguments), op
        for name, wanted in arguments.items():
            assert_same(call.arguments[name], wanted, f"{op}.{name}")


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
