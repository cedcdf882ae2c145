"""Gives a config of transformers the older fields that SGLang's model reads in place of the new ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.configs.dbrx import DbrxFFNConfig
    from sglang.srt.configs.model_config import ModelConfig

# By the type of the language model.
_FIELDS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "exaone_moe": lambda config: {"is_moe_layer": [kind == "sparse" for kind in config.mlp_layer_types]},
    "glm_ocr_text": lambda config: {"attention_bias": False},
    "hunyuan_v1_moe": lambda config: {"moe_intermediate_size": None},
    "paddleocr_vl_text": lambda config: {"rope_is_neox_style": True},
}


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    reason="Some models read a field that transformers does not write. They fail, or take a wrong default.",
    remove_when="SGLang's models read the configs of transformers 5.",
)
def complete_config(
    original: Callable[..., Any], model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    text = model_config.hf_config.get_text_config()
    fields = _FIELDS[text.model_type](text) if text.model_type in _FIELDS else {}
    if theta := (getattr(text, "rope_parameters", None) or {}).get("rope_theta"):
        fields["rope_theta"] = theta
    for config in (model_config.hf_config, text):
        vars(config).update(fields | vars(config))
    return original(model_config, *args, **kwargs)


@pack.wrap(
    "sglang.srt.configs.dbrx:DbrxFFNConfig.__init__",
    reason="It fails on a field that transformers writes, and that repeats the model's width.",
    remove_when="SGLang reads DBRX's config with transformers' class.",
)
def dbrx_config(original: Callable[..., None], self: DbrxFFNConfig, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("hidden_size", None)
    original(self, *args, **kwargs)
