"""Builds and loads the models with sinks or sparse attention without CUDA."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.vllm.pack import OWN_RUNNER, models_of, pack

if TYPE_CHECKING:
    from vllm.model_executor.models.gpt_oss import GptOssModel

_MODELS = "vllm.model_executor.models"


@pack.wrap(
    f"{_MODELS}.gpt_oss:GptOssModel.load_weights",
    versions=OWN_RUNNER,
    feature=models_of("gpt_oss"),
    reason="It chooses its loader by the config, and the one for MXFP4 fills the layout of CUDA's kernels.",
    remove_when="It asks the quantisation config for its name.",
)
def gpt_oss_as_floats(original: Callable[..., Any], self: GptOssModel, weights: Any) -> Any:
    with overridden(self.config, "quantization_config", {"quant_method": None}):
        return original(self, weights)
