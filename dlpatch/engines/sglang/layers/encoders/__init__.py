"""Attention that is not simply causal: in encoders, over an encoder's output, and among scored items."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

__all__ = ["is_encoder", "is_whisper"]

#: Any other model whose attention is not causal is refused, since its other layers may look ahead too.
#: SGLang's ModernBERT gives wrong results, because it clamps the positions to the window's size.
_ENCODERS = ("Bert", "Contriever", "XLMRoberta")


def is_encoder(config: ModelConfig) -> bool:
    return bool(
        (config.hf_config.architectures or [""])[0].startswith(_ENCODERS) or config.is_embedding_gemma
    )


def is_whisper(config: ModelConfig) -> bool:
    return "WhisperForConditionalGeneration" in (config.hf_config.architectures or ())
