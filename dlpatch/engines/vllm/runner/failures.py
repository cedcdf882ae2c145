"""Finds the requests of a step for which no token can be drawn, around vLLM's sampler and without a wait."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.shared.requests import failures

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_states.interface import ModelState
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu.sample.sampler import Sampler

__all__ = ["FailedRows"]


class FailedRows:
    """Looks at the model's logits, and at what the options leave of them, as they pass."""

    def __init__(self, model_state: ModelState, sampler: Sampler) -> None:
        self._compute, self._apply = model_state.compute_sample_logits, sampler.apply_sampling_params
        model_state.compute_sample_logits, sampler.apply_sampling_params = self._checked, self._adjusted
        #: None if the host has seen that no row can fail.
        self._not_finite: Tensor | None = None
        # Drafts are verified in chunks.
        self._no_token_left: list[Tensor] = []
        self._is_adjusted = False

    def begin(self, is_adjusted: bool) -> None:
        """Says whether an option or a grammar changes any logits of this step."""
        self._is_adjusted, self._no_token_left = is_adjusted, []

    def without_marks(self, tokens: Tensor) -> Tensor:
        """Returns tokens that the model can read. A failed request's next step may be under way already."""
        return tokens if self._not_finite is None else tokens.clamp(min=0)

    def mark(self, output: SamplerOutput, step: InputBatch) -> None:
        """Puts a key of `failures.MESSAGES` in place of the tokens of each request that has failed."""
        if self._not_finite is None:
            return
        no_token_left = torch.cat(self._no_token_left) if self._no_token_left else None
        tokens = output.sampled_token_ids
        if not step.num_draft_tokens:
            output.sampled_token_ids = failures.mark(tokens[:, 0], self._not_finite, no_token_left)[:, None]
            return
        codes = failures.mark(torch.zeros_like(step.logits_indices), self._not_finite, no_token_left)
        depths = torch.arange(tokens.shape[1], device=tokens.device)
        rows = (step.cu_num_logits[:-1, None] + depths).clamp_(max=len(codes) - 1)
        # What follows a rejected draft does not count.
        worst = (codes[rows] * (depths < output.num_sampled[:, None])).amin(1, keepdim=True)
        output.sampled_token_ids = torch.where(worst < 0, worst, tokens)

    def _checked(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self._compute(hidden_states).float()
        # Only the host can look at the result for free. One op then does for ten.
        is_sound = logits.is_cpu and not self._is_adjusted and math.isfinite(logits.sum())
        self._not_finite = None if is_sound else failures.set_aside(logits)
        return logits

    def _adjusted(self, *args: Any, **kwargs: Any) -> Tensor:
        logits: Tensor = self._apply(*args, **kwargs)
        if self._is_adjusted:
            self._no_token_left.append(failures.set_aside(logits))
        return logits
