"""Logits processors for the server. They are classes, so that they can be sent to the engine's process.

Neither waits for the device. Their token ids may be padded with -1 anywhere.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["PENALTIES", "LogitBias", "Penalties"]

#: The fields of a request that `Penalties` takes, in its order.
PENALTIES = ("presence_penalty", "frequency_penalty")


@dataclass
class Penalties:
    """Applies OpenAI's presence and frequency penalties, which count the answer's tokens only."""

    presence: float
    frequency: float
    prompt_tokens: int = 0

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        is_token = token_ids >= 0
        in_answer = is_token & (is_token.cumsum(0) > self.prompt_tokens)
        # Image placeholders may lie outside the vocabulary.
        tokens = token_ids.clamp(0, len(logits) - 1)
        counts = logits.new_zeros(len(logits)).scatter_add_(0, tokens, in_answer.to(logits.dtype))[tokens]
        costs = self.frequency * counts + self.presence * counts.clamp(max=1)
        return logits.scatter_(0, tokens, logits[tokens] - costs)


@dataclass
class LogitBias:
    """Adds a bias to the logits of some tokens."""

    biases: dict[int, float]

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        from dlpatch.kernels.transfer import upload

        # On a device, an index that is out of range would end the engine.
        if not all(0 <= token < len(logits) for token in self.biases):
            raise IndexError(f"logit_bias names a token outside the vocabulary of {len(logits)}.")
        if not self.biases:
            return logits
        biases = upload(list(self.biases.values()), logits.device, logits.dtype)
        return logits.index_add_(0, upload(list(self.biases), logits.device), biases)
