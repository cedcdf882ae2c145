"""What vLLM asks of any model, and small parts that several of these share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.model_executor.utils import set_weight_attrs

from dlpatch.engines.vllm.layers.recurrent.own import CausalConv
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["TextModel", "WeightedConv", "own_heads", "parameter", "require_fields"]


def parameter(*shape: int, dtype: torch.dtype | None = None, split: int | None = None) -> nn.Parameter:
    """Returns a parameter of that shape. With `split`, it is this rank's part of that axis."""
    result = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
    if split is not None:
        set_weight_attrs(result, {"weight_loader": sharded_weight_loader(split)})
    return result


def own_heads(heads: int) -> int:
    """Returns this rank's share of a layer's heads."""
    ranks: int = get_tensor_model_parallel_world_size()
    if heads % ranks:
        SUPPORT.refuse(f"{ranks} ranks for this model's {heads} heads", "Choose a number that divides them.")
    return heads // ranks


def require_fields(config: Any, **values: object) -> None:
    """Refuses a config in which one of these fields is there, and has another value."""
    for name, value in values.items():
        if (found := getattr(config, name, value)) != value:
            SUPPORT.refuse_op(f"the variant of {config.model_type} with `{name}={found!r}`")


class WeightedConv(CausalConv):
    """A short convolution that holds its weight."""

    def __init__(self, channels: int, width: int, prefix: str, is_split: bool = False) -> None:
        super().__init__(channels, width, prefix)
        self.weight = parameter(channels, 1, width, dtype=torch.float32, split=0 if is_split else None)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight)


class TextModel(nn.Module):
    """A subclass gives it a decoder, which has `embed` and takes embeddings, token ids and positions."""

    is_hybrid = has_inner_state = True
    hf_to_vllm_mapper = WeightsMapper()

    def __init__(self, decoder: Any, vllm_config: VllmConfig, rows: int | None = None, **logits: Any) -> None:
        super().__init__()
        config, speculation = vllm_config.model_config.hf_text_config, vllm_config.speculative_config
        if speculation and speculation.method not in ("ngram", "ngram_gpu", "draft_model"):
            SUPPORT.refuse(
                f"drafts by the method {speculation.method} for {config.model_type}",
                "vLLM's drafter for this model needs a GPU. Use the method ngram, or none.",
            )
        self.config, self.model = config, decoder
        self.lm_head = ParallelLMHead(rows or config.vocab_size, config.hidden_size, prefix="lm_head")
        if getattr(vllm_config.model_config.hf_config, "tie_word_embeddings", False):
            self.lm_head = self.lm_head.tie_weights(decoder.embed_tokens)
        self.logits_processor = LogitsProcessor(vllm_config.model_config.get_vocab_size(), **logits)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model(embeddings, input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return AutoWeightsLoader(self).load_weights(self.rearranged(self.hf_to_vllm_mapper.apply(weights)))

    def rearranged(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        """Turns the renamed tensors into those that the layers load."""
        return weights
