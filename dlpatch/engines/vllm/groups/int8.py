"""The two options that give sparse attention int8 caches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch.engines.shared.features import SPARSE
from dlpatch.engines.shared.releases import Member
from dlpatch.engines.vllm.pack import CACHE_GROUPS, SPARSE_ATTENTION, pack
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["check_config", "rounds_index", "rounds_latent"]

_INDEX_DTYPE = Member(
    pack.uses(
        "vllm.config.attention:AttentionConfig.indexer_kv_dtype",
        versions=CACHE_GROUPS,
        feature=SPARSE_ATTENTION,
    )
)


def rounds_index(config: VllmConfig) -> bool:
    return bool(_INDEX_DTYPE.read(config.attention_config) == "int8")


def rounds_latent(config: VllmConfig) -> bool:
    return bool(config.cache_config.cache_dtype == "int8_per_token_head")


def check_config(config: VllmConfig) -> None:
    """Raises `UnsupportedError` if an option is set for a model that has no such cache."""
    speculation = config.speculative_config
    # A drafter's copy of the configuration has the options of the model.
    model = speculation.target_model_config if speculation else config.model_config
    if model.hf_text_config.model_type in SPARSE:
        return
    only = "Only DeepSeek-V3.2 and GLM-5 have it."
    if rounds_latent(config):
        SUPPORT.refuse(
            "an int8_per_token_head cache for this model", f"{only} Leave `kv_cache_dtype` at auto."
        )
    if rounds_index(config):
        SUPPORT.refuse("an int8 indexer cache for this model", f"{only} Leave `indexer_kv_dtype` at auto.")
