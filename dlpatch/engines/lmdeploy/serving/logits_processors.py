"""Logits processors for the server. They are classes, so that they can be sent to the engine's process."""

from __future__ import annotations

from collections.abc import Sequence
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
    #: The engine pads each row of token ids with this one, at either end, so it is never counted.
    padding: int = 0
    prompt_tokens: int = 0

    def start_after(self, prompt: Sequence[int], padding: int) -> None:
        self.padding = padding
        self.prompt_tokens = sum(token != padding for token in prompt)

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        from dlpatch.engines.shared.sampling import penalise

        answer = [token for token in token_ids.tolist() if token != self.padding][self.prompt_tokens :]
        penalise(logits, (), answer, 1, self.frequency, self.presence)
        return logits


@dataclass
class LogitBias:
    """Adds a bias to the logits of some tokens."""

    biases: dict[int, float]

    def __call__(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        logits[list(self.biases)] += logits.new_tensor(list(self.biases.values()))
        return logits
