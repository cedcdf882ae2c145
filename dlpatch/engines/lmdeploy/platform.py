"""What lmdeploy's backend is in every release."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lmdeploy.pytorch.backends.default import DefaultOpsBackend

from dlpatch.engines.lmdeploy.layers import attention, elementwise, linear, moe, sampling
from dlpatch.engines.lmdeploy.runner.batch import StepMetadata
from dlpatch.engines.lmdeploy.runner.graphs import DecodeRunner
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared import active

__all__ = ["Backend", "implementation"]

# By the name of lmdeploy's op.
_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "PagedAttention": attention.paged_attention,
    "FlashAttention": attention.VisionAttention,
    "Linear": linear.Linear,
    "LinearW8A8": linear.W8A8Linear,
    "LinearW4A16": linear.AwqLinear,
    "RMSNorm": elementwise.RmsNorm,
    # The W8A8 contract quantises its own input, so this norm need not.
    "RMSNormW8A8": elementwise.RmsNorm,
    "SiluAndMul": elementwise.SiluAndMul,
    "GeluAndMul": elementwise.GeluAndMul,
    "ApplyRotaryEmb": elementwise.Rotary,
    "SoftmaxTopK": moe.SoftmaxTopK,
    "RouterNoauxTC": moe.BiasedRouter,
    "FusedMoE": moe.Experts,
    "MultinomialSampling": sampling.SeededSampling,
}
# Plain torch in lmdeploy's default backend, and right on any device.
_PORTABLE = {"RotaryEmbedding", "LayerNorm", "Embedding", "RouterGemm", "CacheBlockCopy"}


def implementation(op: str) -> Callable[..., Any] | None:
    """What builds `op`, or None for the engine's own. Raises `UnsupportedError` if neither will do."""
    if op not in _IMPLEMENTATIONS and op not in _PORTABLE:
        if "F8" in op:
            SUPPORT.require("fp8")
        SUPPORT.refuse_op(f"lmdeploy's {op}")
    return _IMPLEMENTATIONS.get(op)


class Backend(DefaultOpsBackend):
    @staticmethod
    def get_name() -> str:
        return active.context().vendor.name

    @staticmethod
    def get_attention_metadata_cls() -> type:
        return StepMetadata

    @classmethod
    def update_step_context(cls, step_context: Any) -> Any:
        step_context.attn_metadata = StepMetadata.of(step_context)
        return step_context

    @staticmethod
    def build_graph_runner(
        model: Any, model_config: Any, cache_config: Any, backend_config: Any, device: Any
    ) -> DecodeRunner:
        return DecodeRunner(model, model_config, cache_config, backend_config, device)

    @staticmethod
    def ccl_backend() -> str:
        return active.context().vendor.collective_backend

    @staticmethod
    def support_ray() -> bool:
        return active.context().vendor.ray_resource is not None
