"""Logits processors for the server. They are classes, so that they can be sent to the engine's process."""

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
        from dlpatch.engines.shared.sampling import penalise

        answer = token_ids[self.prompt_tokens :].tolist()
        penalise(logits, (), answer, 1, self.frequency, self.presence)
        return logits


@dataclass
class LogitBias:
    """Adds a bias to the logits of some tokens."""

    biases: dict[int, float]

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        logits[list(self.biases)] += logits.new_tensor(list(self.biases.values()))
        return logits
