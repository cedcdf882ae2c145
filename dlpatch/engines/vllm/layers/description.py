"""Finds the description of a quantised checkpoint with vLLM's means, which also reach the model hubs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, list_filtered_repo_files

from dlpatch.checkpoints.description import Description, describe

if TYPE_CHECKING:
    from vllm.config.model import ModelConfig

__all__ = ["description_of"]


def description_of(model_config: ModelConfig) -> Description | None:
    """Returns None for a float checkpoint."""
    model, revision = model_config.model, model_config.revision
    configs = (model_config.hf_config, model_config.hf_text_config)
    keys = ("quantization_config", "compression_config")
    stated = {key: value for config in configs for key in keys if (value := getattr(config, key, None))}
    names = list_filtered_repo_files(model, ["quant*.json"], revision)
    return describe(stated, names, lambda name: get_hf_file_to_dict(name, model, revision))
