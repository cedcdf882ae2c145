"""Builds and loads the models with sinks or sparse attention without CUDA."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.vllm.pack import CACHE_GROUPS, SPARSE_ATTENTION, models_of, pack
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.config.vllm import VllmConfig
    from vllm.model_executor.models.gpt_oss import GptOssModel
    from vllm.model_executor.models.mimo_v2 import MiMoV2Attention
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

_MODELS = "vllm.model_executor.models"


@pack.wrap(
    f"{_MODELS}.gpt_oss:GptOssModel.load_weights",
    versions=CACHE_GROUPS,
    feature=models_of("gpt_oss"),
    reason="It chooses its loader by the config, and the one for MXFP4 fills the layout of CUDA's kernels.",
    remove_when="It asks the quantisation config for its name.",
)
def gpt_oss_as_floats(original: Callable[..., Any], self: GptOssModel, weights: Any) -> Any:
    with overridden(self.config, "quantization_config", {"quant_method": None}):
        return original(self, weights)


@pack.wrap(
    f"{_MODELS}.mimo_v2:MiMoV2Attention.__init__",
    versions=CACHE_GROUPS,
    feature=models_of("mimo_v2"),
    reason="For keys and values of two sizes, it chooses one of vLLM's own attention backends.",
    remove_when="vLLM leaves that choice to the platform.",
)
def mimo_backend(original: Callable[..., None], self: MiMoV2Attention, *args: Any, **kwargs: Any) -> None:
    from vllm.config import get_current_vllm_config

    from dlpatch.engines.vllm.layers.attention import Backend

    chosen = SimpleNamespace(name=Backend.get_name(), get_class=lambda: Backend)
    with overridden(get_current_vllm_config().attention_config, "backend", chosen):
        original(self, *args, **kwargs)


@pack.wrap(
    f"{_MODELS}.config:GlmMoeDsaForCausalLM.verify_and_update_config",
    versions=CACHE_GROUPS,
    feature=SPARSE_ATTENTION,
    reason="transformers' config of GLM-5 lacks two fields by which vLLM builds the indexers.",
    remove_when="vLLM reads `indexer_types`, and knows how GLM-5's indexer rotates.",
)
def glm_indexers(original: Callable[..., None], vllm_config: VllmConfig) -> None:
    original(vllm_config)
    configs = [vllm_config.model_config.hf_config]
    if (speculation := vllm_config.speculative_config) and speculation.method == "mtp":
        configs.append(speculation.draft_model_config.hf_config)
    for config in configs:
        settings: dict[str, Any] = vars(config)
        settings.setdefault("indexer_rope_interleave", True)
        if kinds := settings.get("indexer_types"):
            settings["index_topk_pattern"] = "".join("S" if kind == "shared" else "F" for kind in kinds)


@pack.wrap(
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator:MTPSpeculator.load_draft_model",
    versions=CACHE_GROUPS,
    feature=SPARSE_ATTENTION,
    reason="A drafter may skip its indexer after the first draft, but all of its passes share their graphs.",
    remove_when="The sparse ops take the indices of an earlier token.",
)
def index_every_draft(original: Callable[..., Any], self: MTPSpeculator, *args: Any, **kwargs: Any) -> Any:
    model = original(self, *args, **kwargs)
    if self.share_mtp_topk_indices:
        logger.info("`index_share_for_mtp_iteration` has no effect: each draft runs the indexer.")
        self.share_mtp_topk_indices = False
    return model
