"""vLLM's own classes for the dense models that it hands to transformers by default."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.model_executor.models import qwen3
from vllm.model_executor.models.llama import LlamaForCausalLM

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["native_class"]


class Qwen2ForCausalLM(qwen3.Qwen3ForCausalLM):
    """Qwen2, made of Qwen3's layers with biases and without norms on query and key."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        config.attention_bias, config.qk_norm = True, False
        super().__init__(vllm_config=vllm_config, prefix=prefix)


def native_class(chosen: type, model_config: Any) -> type | None:
    """Returns vLLM's own class, or None if the user asked for transformers or a pack brought a class."""
    if model_config.model_impl != "auto" or chosen.__name__ != "TransformersForCausalLM":
        return None
    config = model_config.hf_config
    # These classes give every layer the same window.
    if len(set(getattr(config, "layer_types", None) or ())) > 1:
        return None
    classes = {"LlamaForCausalLM": LlamaForCausalLM, "Qwen2ForCausalLM": Qwen2ForCausalLM}
    return classes.get(config.architectures[0])
