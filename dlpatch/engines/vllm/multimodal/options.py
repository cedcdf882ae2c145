"""Checks and fits vLLM's configuration for a model that takes more than text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean import limits as lean_limits
from dlpatch.engines.vllm.pack import ENCODER_DECODER
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

__all__ = [
    "check_config",
    "fit_config",
    "has_bidirectional_images",
    "has_publishers_processor",
    "sees_whole_prompt",
    "takes_media",
]

# The key under which Moonshot's image processors have their settings.
_MOONSHOT = "media_proc_cfg"
_TOWERS = ("vision_config", "audio_config")
_TEXT_ALONE = "Pass `language_model_only` to serve text alone."


def takes_media(model: ModelConfig) -> bool:
    return model.multimodal_config is not None and not model.multimodal_config.language_model_only


def has_bidirectional_images(model: ModelConfig) -> bool:
    """Tells whether the tokens of an image also see those after them. Older releases refuse such towers."""
    return compat.has_own_runner() and takes_media(model) and bool(model.is_mm_prefix_lm)


def sees_whole_prompt(model: ModelConfig) -> bool:
    """Tells whether a prompt with an image is one block with it. vLLM itself would leave its text causal."""
    return has_bidirectional_images(model) and model.hf_config.model_type == "paligemma"


def has_publishers_processor(model: ModelConfig) -> bool:
    """Tells whether the checkpoint has Moonshot's image processor, which vLLM's own class of Kimi needs."""
    from vllm.transformers_utils.config import get_hf_image_processor_config

    return _MOONSHOT in get_hf_image_processor_config(model.model, model.hf_token, model.revision)


def check_config(config: VllmConfig) -> None:
    """Raises `UnsupportedError` for a model or a combination whose answers would be wrong."""
    model = config.model_config
    if model.is_encoder_decoder:
        _check_encoder_decoder(config)
    if not takes_media(model):
        return
    if has_bidirectional_images(model) and model.use_mla:
        SUPPORT.refuse("latent attention within images, for which it has no op", _TEXT_ALONE)
    if has_bidirectional_images(model) and model.hf_config.model_type == "molmo2":
        SUPPORT.refuse("attention from one image to later images, for which it has no op", _TEXT_ALONE)
    if config.parallel_config.enable_dbo and _keeps_rows_of_a_step(model):
        SUPPORT.refuse(
            "dual-batch overlap for a model with a deep stack or with embeddings for each layer",
            "Leave out `enable_dbo`.",
        )


def fit_config(config: VllmConfig) -> None:
    """Makes the scheduler compute tokens that see each other in one step, and gets pixels normalised."""
    model, scheduler = config.model_config, config.scheduler_config
    stated = model.hf_image_processor_config.get(_MOONSHOT, model.hf_image_processor_config)
    is_stated = {"image_mean", "image_std"} <= stated.keys()
    if takes_media(model) and compat.NORMALISES_ON_DEVICE.exists and not is_stated:
        # vLLM would go by the file alone, and pass raw pixels. The processor knows its own defaults.
        setattr(model.multimodal_config, compat.NORMALISES_ON_DEVICE.name, False)
    if has_bidirectional_images(model):
        scheduler.disable_chunked_mm_input = True
        # An image that is longer than this would never be scheduled.
        scheduler.long_prefill_token_threshold = 0


def _check_encoder_decoder(config: VllmConfig) -> None:
    if not compat.has_cache_groups():
        raise UnsupportedError(lean_limits.refusal("encoder_decoder", "0.35"))
    ENCODER_DECODER.require()
    # Each changes the rows of a step, which the encoder's tables would not follow.
    options = {
        "speculative_config": config.speculative_config,
        "enable_dbo": config.parallel_config.enable_dbo,
    }
    for option in filter(options.get, options):
        SUPPORT.refuse(f"`{option}` for an encoder-decoder model", "Leave it out.")


def _keeps_rows_of_a_step(model: ModelConfig) -> bool:
    """Such a model fills buffers before a step, and both halves would read their first rows."""
    parts = vars(vars(model.hf_config).get("thinker_config") or model.hf_config)
    configs = filter(None, [model.hf_config, model.hf_text_config, *map(parts.get, _TOWERS)])
    return any(
        value and (name.startswith("deepstack") or name == "hidden_size_per_layer_input")
        for config in configs
        for name, value in (config if isinstance(config, dict) else vars(config)).items()
    )
