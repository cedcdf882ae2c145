"""lmdeploy's table for the binder.

A layer gets its implementation from the backend when it is built, so most rows change nothing. They only
say whether it is on the kernels. lmdeploy's classes are named and not imported, because most exist in some
releases only. A class that is renamed matches no row, and is then reported as a fallback.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.layers.families import deepseek, gated_delta, routers, sparse
from dlpatch.engines.shared.layers.binder import Binding, Layer, PlainTorch, instance_of
from dlpatch.kernels import contracts, fallbacks

__all__ = ["BINDINGS"]


def _class_names(value: object) -> list[str]:
    return [f"{base.__module__}.{base.__name__}" for base in type(value).__mro__]


def _named(*names: str) -> Callable[[Any], bool]:
    """Matches the instances of these classes, whose names are relative to `lmdeploy.pytorch`."""
    wanted = {f"lmdeploy.pytorch.{name}" for name in names}
    return lambda module: not wanted.isdisjoint(_class_names(module))


def _exactly(*names: str) -> Callable[[Any], bool]:
    """Matches no subclass, because that may compute something else."""
    return lambda module: _class_names(module)[0].removeprefix("lmdeploy.pytorch.") in names


def _has_our_implementation(module: object) -> bool:
    return any(name.startswith(f"{__package__}.") for name in _class_names(getattr(module, "impl", None)))


def _default_implementation(layer: Layer) -> PlainTorch:
    return PlainTorch(
        fallbacks.LAYER, f"{type(layer.module).__name__} gets lmdeploy's default implementation"
    )


def _torch_linear(layer: Layer) -> PlainTorch:
    return PlainTorch(fallbacks.LAYER, "the model builds a torch.nn.Linear, which does not ask the backend")


def _moe_gate(layer: Layer) -> PlainTorch | None:
    if compat.moe_gate_routes(layer.module):
        return PlainTorch(contracts.MoeRouting.name, "MoEGate chooses the experts itself")
    if compat.moe_gate_computes_logits():
        return PlainTorch(fallbacks.LAYER, "MoEGate computes the router's logits itself")
    return None


_needs_no_kernel = _named(
    "nn.embedding.ParallelEmbedding",
    "nn.moe.base.MoEAllReduce",
    "models.glm_moe_dsa.DSATopKIndicesBuffer",
    # These make the angles for the rotary op, once a step.
    "backends.rotary_embedding.RotaryEmbeddingImpl",
    "nn.rotary_embedding.FopeRotaryEmbedding",
    "nn.rotary_embedding.MRotaryEmbedding",
    "models.qwen2_vl.VisionRotaryEmbedding",
    "models.qwen2_5_vl.Qwen2_5_VisionRotaryEmbedding",
)

# These have their implementation under another name than `impl`, or in a helper that is no module.
_is_on_the_kernels = _named("nn.gated_delta.CausalConv1d", "nn.nsa.IndexerTopKFP8")
# These hold a few parameters for the ops of their children.
_feeds_the_kernels = _named(
    "models.qwen3_5.Qwen3_5GatedDeltaNet",
    "models.gpt_oss.GptOssAttention",
    "models.llama_eagle3.Eagle3LlamaForCausalLM",
    "models.qwen3_dflash.DFlashDraftModel",
)
_has_wide_norms = _named(
    "models.deepseek_v32.DeepseekV32Model",
    "models.deepseek_v32_mtp.DeepseekV32MTPModel",
    "models.glm_moe_dsa_mtp.GlmMoeDsaMTPModel",
)
_is_sparse_attention = _exactly(
    "models.deepseek_v32.DeepseekV32Attention", "models.glm_moe_dsa.GlmMoeDsaAttention"
)

BINDINGS = (
    # The children of such a layer only hold its weights.
    Binding(_has_our_implementation, lambda layer: None, covers_children=True),
    Binding(_needs_no_kernel, lambda layer: None),
    Binding(lambda module: hasattr(module, "impl"), _default_implementation),
    Binding(instance_of(torch.nn.Linear), _torch_linear),
    Binding(_named("models.deepseek_v2.MoEGate"), _moe_gate),
    Binding(_is_on_the_kernels, lambda layer: None),
    Binding(_feeds_the_kernels, lambda layer: None),
    Binding(instance_of(gated_delta.GatedNorm), lambda layer: None),
    Binding(_exactly("models.deepseek_v2.DeepseekV2Attention"), deepseek.bind_attention),
    Binding(_has_wide_norms, sparse.narrow_norms),
    Binding(_is_sparse_attention, sparse.bind_attention),
    Binding(_exactly("models.qwen3_next.Qwen3NextGatedDeltaNet"), gated_delta.bind_qwen3_next),
    Binding(_exactly("models.qwen3_5_moe.Qwen3_5MoeTopKRouter"), routers.bind_qwen3_5),
    Binding(_exactly("models.gpt_oss.GptOssTopKRouter"), routers.bind_gpt_oss),
)
