"""Gives each attention layer the mask that the config's `layer_types` names, as transformers does."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

_READS_LAYER_TYPES = "lmdeploy reads `layer_types`."


def _layer_types(hf_config: Any) -> list[str]:
    return list(getattr(hf_config.get_text_config(), "layer_types", None) or ())


@pack.wrap(
    "lmdeploy.pytorch.config:ModelConfig.from_hf_config",
    reason="If one layer has a sliding window, the cache drops the earlier tokens of all layers.",
    remove_when=_READS_LAYER_TYPES,
)
def keep_cache_for_full_layers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    if "full_attention" in _layer_types(config.hf_config):
        config.sliding_window = -1
    return config


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent.build_model",
    reason="Qwen's layers all get the window or none, and Llama 4's attend beyond their chunk.",
    remove_when=_READS_LAYER_TYPES,
)
def mask_by_layer_type(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    original(self)
    give_masks(self.patched_model, self.model_config.hf_config)


def give_masks(model: Any, hf_config: Any) -> None:
    """Sets the window or the chunk of each attention layer, before its first step."""
    from dlpatch.engines.lmdeploy.layers.attention import PagedAttention
    from dlpatch.engines.shared.weights.names import decoder_layer

    config, kinds = hf_config.get_text_config(), _layer_types(hf_config)
    for name, module in model.named_modules() if kinds else ():
        attention, index = getattr(module, "impl", None), decoder_layer(name)
        if type(attention) is PagedAttention and index is not None:
            attention.sliding_window = config.sliding_window if kinds[index] == "sliding_attention" else None
            if kinds[index] == "chunked_attention":
                attention.chunk_size = config.attention_chunk_size
