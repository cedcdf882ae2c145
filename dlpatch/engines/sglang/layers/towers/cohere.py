"""The dense decoder behind Command A Vision's tower."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.srt.models.commandr import Cohere2ForCausalLM
from torch import Tensor

from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

__all__ = ["DecoderOfEmbeddings"]


class DecoderOfEmbeddings(Cohere2ForCausalLM):
    """SGLang's own class takes token ids alone, so no image could reach it."""

    def get_input_embeddings(self) -> Any:
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: ForwardBatch,
        input_embeds: Tensor,
        get_embedding: bool = False,
    ) -> Any:
        embedding = self.model.embed_tokens
        with overridden(embedding, "forward", lambda _: input_embeds):
            hidden_states = self.model(input_ids, positions, forward_batch)
        if get_embedding:
            return hidden_states
        return self.logits_processor(input_ids, hidden_states, embedding, forward_batch)
