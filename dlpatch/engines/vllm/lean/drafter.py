"""Speculative decoding with DeepSeek's multi-token prediction (MTP) layer.

At each position the layer takes the model's hidden state and the next token, and predicts the token after it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import DraftTokenIds

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.binder import bind_model
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.binding import BINDINGS
from dlpatch.engines.vllm.lean.batch import build_step
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP, DeepSeekMultiTokenPredictorLayer
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM

__all__ = ["Drafter"]


class Drafter:
    """The MTP layer. It shares the embedding and the output head of the model `target`."""

    def __init__(self, config: VllmConfig, target: DeepseekV2ForCausalLM, context: Context) -> None:
        self._config = config
        self._model: DeepSeekMTP = get_model(
            vllm_config=config, model_config=config.speculative_config.draft_model_config
        )
        self._model.model.embed_tokens = target.model.embed_tokens
        layers: list[DeepSeekMultiTokenPredictorLayer] = list(self._model.model.layers.values())
        for layer in layers:
            layer.shared_head.head = target.lm_head
        bind_model(self._model, BINDINGS, context, config.model_config.dtype)

    def propose(self, requests: list[ScheduledRequest], hidden_states: Tensor) -> DraftTokenIds:
        """Returns each request's drafts. Call it after the sequences have taken this step's tokens.

        A prefill that has not ended only fills the layer's cache.
        """
        inputs: list[ScheduledRequest] = []
        rows: list[int] = []
        for request in requests:
            # This leaves out the rows of rejected drafts.
            next_tokens = request.sequence.tokens[request.num_cached_tokens + 1 : request.kv_len + 1]
            inputs.append(replace(request, first_row=len(rows), tokens=next_tokens))
            rows += request.rows[: len(next_tokens)]
        drafts: dict[str, list[int]] = {
            request.sequence.id: [] for request in requests if request.num_samples
        }
        for _ in range(self._config.speculative_config.num_speculative_tokens):
            if not inputs:
                break
            hidden_states, predicted = self._predict(inputs, _select(hidden_states, rows))
            previous, inputs, rows = inputs, [], []
            for request, draft in zip(previous, predicted, strict=True):
                if request.num_samples:
                    drafts[request.sequence.id].append(draft)
                    if request.kv_len < self._capacity(request):
                        inputs.append(
                            replace(
                                request, first_row=len(rows), num_cached_tokens=request.kv_len, tokens=[draft]
                            )
                        )
                        rows.append(request.rows[-1])
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def _predict(self, requests: list[ScheduledRequest], hidden_states: Tensor) -> tuple[Tensor, list[int]]:
        step = build_step(requests, self._config.cache_config.block_size, hidden_states.device)
        with set_forward_context(step.batch, self._config, num_tokens=len(hidden_states)):
            output = self._model(input_ids=step.tokens, positions=step.positions, hidden_states=hidden_states)
        for_logits, for_next_step = compat.mtp_hidden_states(output)
        logits = self._model.compute_logits(_select(for_logits, [request.rows[-1] for request in requests]))
        return for_next_step, logits.argmax(-1).tolist()

    def _capacity(self, request: ScheduledRequest) -> int:
        """Returns how many of the sequence's tokens fit in the cache."""
        allocated = len(request.sequence.block_table) * self._config.cache_config.block_size
        return int(min(allocated, self._config.model_config.max_model_len))


def _select(hidden_states: Tensor, rows: list[int]) -> Tensor:
    return hidden_states[torch.tensor(rows, device=hidden_states.device)]
