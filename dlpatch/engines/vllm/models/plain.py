"""What vLLM asks of a decoder whose layers pass on hidden states and a residual."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import maybe_prefix

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["PlainModel"]

#: Takes a layer's index and its prefix.
_LayerMaker = Callable[[int, str], nn.Module]


class Decoder(nn.Module):
    def __init__(self, config: Any, make_layer: _LayerMaker, prefix: str) -> None:
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        indices = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(make_layer(index, f"{prefix}.layers.{index}") for index in indices)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class PlainModel(nn.Module):
    """A subclass gives it the layers, and loads the weights."""

    def __init__(self, vllm_config: VllmConfig, make_layer: _LayerMaker, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.model = Decoder(config, make_layer, maybe_prefix(prefix, "model"))
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        if getattr(config, "tie_word_embeddings", False):
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        x, residual = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds, None
        for layer in self.model.layers:
            x, residual = layer(positions, x, residual)
        return self.model.norm(x, residual)[0]

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)
