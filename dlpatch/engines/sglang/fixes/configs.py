"""Gives a config of transformers the older fields that SGLang's model reads in place of the new ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.compat import RECURRENT_RELEASES
from dlpatch.engines.sglang.pack import models_of, pack
from dlpatch.engines.sglang.support import SUPPORT

if TYPE_CHECKING:
    from sglang.srt.configs.dbrx import DbrxFFNConfig
    from sglang.srt.configs.model_config import ModelConfig

# By the type of the language model.
_FIELDS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "exaone_moe": lambda config: {"is_moe_layer": [kind == "sparse" for kind in config.mlp_layer_types]},
    "glm_moe_dsa": lambda config: {"indexer_rope_interleave": True},
    "glm_ocr_text": lambda config: {"attention_bias": False},
    "gpt_oss": lambda config: {"swiglu_limit": 7.0},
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
    if text.model_type == "mimo_v2_flash":
        _flatten_rotary(text)
    if theta := (getattr(text, "rope_parameters", None) or {}).get("rope_theta"):
        fields["rope_theta"] = theta
    for config in (model_config.hf_config, text):
        vars(config).update(fields | vars(config))
    return original(model_config, *args, **kwargs)


def _flatten_rotary(config: Any) -> None:
    """Rewrites a rotary embedding for each kind of layer as one, with a second base for sliding layers."""
    by_kind = getattr(config, "rope_parameters", None) or {}
    if "sliding_attention" not in by_kind:
        return
    full, sliding = by_kind["full_attention"], by_kind["sliding_attention"]
    if sliding | {"rope_theta": full["rope_theta"]} != full:
        SUPPORT.refuse("rotary embeddings that differ between layers in more than their base")
    config.rope_parameters, config.rope_theta = full, full["rope_theta"]
    config.swa_rope_theta = sliding["rope_theta"]
    config.partial_rotary_factor = full.get("partial_rotary_factor", 1.0)


@pack.wrap(
    "sglang.srt.configs.qwen3_next:Qwen3NextConfig.__init__",
    feature=models_of("qwen3_next"),
    reason="It loses the `rope_parameters` that transformers writes, and rotates with a default base.",
    remove_when="SGLang reads Qwen3-Next's config with transformers' class.",
)
def qwen3_next_rotary(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if given := kwargs.get("rope_parameters"):
        self.rope_parameters, self.rope_theta = given, given.get("rope_theta", self.rope_theta)
        self.partial_rotary_factor = given.get("partial_rotary_factor", self.partial_rotary_factor)


@pack.wrap(
    "sglang.srt.configs.mamba2:Mamba2Config.__init__",
    versions=RECURRENT_RELEASES,
    feature=models_of("mamba2"),
    reason="SGLang reads the mixer's width, and whether it has a norm, from fields that transformers omits.",
    remove_when="SGLang derives them as transformers does.",
)
def mamba2_config(original: Callable[..., None], self: Any, **kwargs: Any) -> None:
    original(self, **{"rms_norm": True} | kwargs)
    self.intermediate_size = int(self.expand * self.hidden_size)


@pack.wrap(
    "sglang.srt.configs.dbrx:DbrxFFNConfig.__init__",
    reason="It fails on a field that transformers writes, and that repeats the model's width.",
    remove_when="SGLang reads DBRX's config with transformers' class.",
)
def dbrx_config(original: Callable[..., None], self: DbrxFFNConfig, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("hidden_size", None)
    original(self, *args, **kwargs)


@pack.wrap(
    "sglang.srt.configs.kimi_linear:KimiLinearConfig.__init__",
    feature=models_of("kimi_linear"),
    reason="It reads the kinds of the layers in the publisher's form, and transformers writes another.",
    remove_when="SGLang reads Kimi-Linear's config with transformers' class.",
)
def kimi_linear_config(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if not kwargs.get("linear_attn_config") and "linear_head_dim" in kwargs:
        numbered = list(enumerate(kwargs["layer_types"], 1))
        kwargs["linear_attn_config"] = {
            "kda_layers": [number for number, kind in numbered if kind == "linear_attention"],
            "full_attn_layers": [number for number, kind in numbered if kind != "linear_attention"],
            "head_dim": kwargs["linear_head_dim"],
            "num_heads": kwargs["linear_num_heads"],
            "short_conv_kernel_size": kwargs["linear_conv_kernel_dim"],
        }
        dense = kwargs["mlp_layer_types"].count("dense")
        kwargs = {"mla_use_nope": True, "first_k_dense_replace": dense} | kwargs
    original(self, *args, **kwargs)
