"""Runs DeepSeek-V3.2 and GLM-5, whose indexer chooses the positions that a token attends to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import SPARSE_ATTENTION, pack
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from lmdeploy.pytorch.config import ModelConfig
    from lmdeploy.pytorch.models.deepseek_v32 import Indexer

    from dlpatch.engines.lmdeploy.layers.families.sparse import IndexTopK

_SINCE = ">=0.18"
_MODELS = "lmdeploy.pytorch.models"
_ONLY_FP8 = "The indexer is built for one fused kernel, with projections in bfloat16 and a cache in FP8."
_FROM_BACKEND = "The backend chooses the indexer's dtypes."


@pack.wrap(
    "lmdeploy.pytorch.configurations.deepseek_v32:DeepseekV32ModelConfigBuilder.build",
    versions=_SINCE,
    feature=SPARSE_ATTENTION,
    reason="The config demands FlashMLA, and a cache in bfloat16 whatever the model's dtype.",
    remove_when="lmdeploy demands them only on CUDA.",
)
def sparse_without_flash_mla(
    original: Callable[..., ModelConfig], cls: type, hf_config: Any, *args: Any, **kwargs: Any
) -> ModelConfig:
    from lmdeploy.pytorch.configurations import deepseek_v2

    with overridden(deepseek_v2, "flash_mla_available", lambda: True):
        config = original(cls, hf_config, *args, **kwargs)
    config.use_flash_mla = hf_config.use_flash_mla = False
    config.mla_kv_cache_dtype = None
    compat.forget_cuda_libraries(config)
    return config


@pack.wrap(
    f"{_MODELS}.deepseek_v32:Indexer.__init__",
    versions=_SINCE,
    feature=SPARSE_ATTENTION,
    reason=_ONLY_FP8,
    remove_when=_FROM_BACKEND,
)
@pack.wrap(
    f"{_MODELS}.glm_moe_dsa:GlmMoeDsaIndexer.__init__",
    versions=_SINCE,
    feature=SPARSE_ATTENTION,
    reason=_ONLY_FP8,
    remove_when=_FROM_BACKEND,
)
def indexer_in_models_dtype(original: Callable[..., None], self: Indexer, *args: Any, **kwargs: Any) -> None:
    from lmdeploy.pytorch import envs

    with overridden(envs, "disable_dsa_indexer_fusion", True):
        original(self, *args, **kwargs)
    cast("IndexTopK", self.indexer_topk.index_impl).dtype = self.wk.weight.dtype


@pack.wrap(
    "lmdeploy.pytorch.configurations.glm_moe_dsa:GlmMoeDsaModelConfigBuilder.build",
    versions=_SINCE,
    feature=SPARSE_ATTENTION,
    reason="Without `indexer_rope_interleave`, GLM's indexer rotates other pairs than transformers' does.",
    remove_when="lmdeploy's model agrees with transformers'.",
)
def glm_indexer_pairs(
    original: Callable[..., ModelConfig], cls: type, hf_config: Any, *args: Any, **kwargs: Any
) -> ModelConfig:
    vars(hf_config).setdefault("indexer_rope_interleave", True)
    return original(cls, hf_config, *args, **kwargs)


pack.uses("lmdeploy.pytorch.envs:disable_dsa_indexer_fusion", versions=_SINCE, feature=SPARSE_ATTENTION)
# `layers/families/sparse.py` stands in for this code, or takes it apart.
for _method in (
    *(
        f"deepseek_v32:DeepseekV32Attention.{name}"
        for name in ("forward", "_qkv_proj", "_q_proj", "_kv_proj")
    ),
    "deepseek_v32:Indexer.forward",
    "glm_moe_dsa:GlmMoeDsaAttention.forward",
    "glm_moe_dsa:GlmMoeDsaIndexer.forward",
):
    pack.watch(
        f"{_MODELS}.{_method}",
        versions=_SINCE,
        feature=SPARSE_ATTENTION,
        reason="The layer gets a forward that passes the latent and rope parts without joining them.",
    )
