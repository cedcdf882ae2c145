"""Scores the tokens of a prompt a slice at a time, so that the logits of all of them never exist at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import ModelInputs

__all__ = ["PromptScorer"]

# With a vocabulary of 150,000 tokens, a slice takes 150 MB in float32.
_ROWS_AT_ONCE = 256


@dataclass
class PromptScorer:
    """Scores the prefills of one worker. Each row of hidden states predicts the next token of its prompt."""

    project: Callable[[Tensor], Tensor]
    # The last row of a chunk predicts the first token of the next. Only one prompt is in chunks at a time.
    _carried: Tensor | None = None

    def losses(self, hidden: Tensor, inputs: ModelInputs) -> Tensor:
        """Returns the summed cross-entropy of each prompt's tokens in this step."""
        lengths = inputs.seq_length.tolist()
        rows, targets = self._pairs(hidden, inputs, torch.arange(len(hidden), device=hidden.device))
        logprobs = self._score(rows, targets, top=0, normalise=True)[0][:, 0]
        if len(lengths) == 1:
            return -logprobs.sum()[None]
        # Between two prompts, the last row of one is paired with the first token of the next.
        parts = torch.cat((logprobs, logprobs.new_zeros(1))).split(lengths)
        return -torch.stack([part[:-1].sum() for part in parts])

    def logprobs(
        self, hidden: Tensor, inputs: ModelInputs, top: int, normalise: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the scores and ids of each wanted token, and of the `top` likeliest beside it."""
        return self._score(*self._pairs(hidden, inputs, inputs.logits_indices), top, normalise)

    def _pairs(self, hidden: Tensor, inputs: ModelInputs, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Returns those of the wanted rows whose next token is known by now, and these tokens."""
        token_ids, carried = inputs.input_ids.flatten(), None
        reaches_end = bool(len(wanted)) and int(wanted[-1]) == len(hidden) - 1
        if inputs.is_chunk:
            carried = None if inputs.is_first_chunk else self._carried
            self._carried = hidden[-1:].clone() if reaches_end and not inputs.is_last_chunk else None
        if reaches_end:
            wanted = wanted[:-1]
        rows, targets = hidden[wanted], token_ids[wanted + 1]
        if carried is None:
            return rows, targets
        return torch.cat((carried, rows)), torch.cat((token_ids[:1], targets))

    def _score(self, rows: Tensor, targets: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor]:
        values, ids = [], []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            scores = self.project(rows[None, part])[0].float()
            if normalise:
                scores = scores.log_softmax(-1)
            chosen = targets[part, None]
            if top:
                chosen = torch.cat((chosen, scores.topk(min(top, scores.shape[-1])).indices), 1)
            values.append(scores.gather(1, chosen))
            ids.append(chosen)
        if not values:
            return rows.new_zeros(0, 1, dtype=torch.float32), targets.new_zeros(0, 1)
        return torch.cat(values), torch.cat(ids)
