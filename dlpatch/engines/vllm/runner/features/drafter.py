"""Speculative decoding with DeepSeek's multi-token prediction (MTP) layer.

At each position the layer takes the model's hidden state and the next token, and predicts the one after.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import DraftTokenIds

from dlpatch.engines.vllm.layers.binding import bind_kernels
from dlpatch.engines.vllm.runner.batch import build_step
from dlpatch.engines.vllm.runner.sequences import Part

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Drafter:
    def __init__(self, config: VllmConfig, target: Any) -> None:
        self._config = config
        self._model = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
        self._model.model.embed_tokens = target.model.embed_tokens
        for layer in self._model.model.layers.values():
            layer.shared_head.head = target.lm_head
        bind_kernels(self._model, config.model_config.dtype)

    def propose(self, parts: list[Part], hidden: Tensor) -> DraftTokenIds:
        """Call it after the sequences have taken this step's tokens. Prefills only fill the layer's cache."""
        shifted: list[Part] = []
        rows: list[int] = []
        for part in parts:
            # This leaves out the rows of rejected drafts.
            following = part.sequence.tokens[part.start + 1 : part.start + 1 + len(part.tokens)]
            shifted.append(replace(part, row=len(rows), tokens=following))
            rows += part.rows[: len(following)]
        drafts: dict[str, list[int]] = {part.sequence.id: [] for part in parts if part.samples}
        for _ in range(self._config.speculative_config.num_speculative_tokens):
            if not shifted:
                break
            hidden, guesses = self._predict(shifted, _select(hidden, rows))
            previous, shifted, rows = shifted, [], []
            for part, guess in zip(previous, guesses, strict=True):
                stop = part.start + len(part.tokens)
                if part.samples:
                    drafts[part.sequence.id].append(guess)
                    if stop < self._capacity(part):
                        shifted.append(replace(part, row=len(rows), start=stop, tokens=[guess]))
                        rows.append(part.rows[-1])
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def _predict(self, parts: list[Part], hidden: Tensor) -> tuple[Tensor, list[int]]:
        step = build_step(parts, self._config.cache_config.block_size, hidden.device)
        with set_forward_context(step.batch, self._config, num_tokens=len(hidden)):
            output = self._model(input_ids=step.tokens, positions=step.positions, hidden_states=hidden)
        # Newer releases return the state for the logits and the one to feed back apart.
        for_logits, for_next = output if isinstance(output, tuple) else (output, output)
        logits = self._model.compute_logits(_select(for_logits, [part.rows[-1] for part in parts]))
        return for_next, logits.argmax(-1).tolist()

    def _capacity(self, part: Part) -> int:
        allocated = len(part.sequence.blocks) * self._config.cache_config.block_size
        return int(min(allocated, self._config.model_config.max_model_len))


def _select(hidden: Tensor, rows: list[int]) -> Tensor:
    return hidden[torch.tensor(rows, device=hidden.device)]
