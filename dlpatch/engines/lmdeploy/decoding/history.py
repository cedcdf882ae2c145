"""Gives each place of a step with drafts the tokens before it, for penalties and `min_new_tokens`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import SamplingInputs

__all__ = ["PADDING", "add_tokens"]

PADDING = -1


def add_tokens(inputs: SamplingInputs, tokens: Tensor, counts: Tensor) -> None:
    """Adds the first `counts` of each row of `tokens` to that row's history."""
    inputs.num_ignore_eos = inputs.num_ignore_eos - counts
    inputs.all_ids = _appended(inputs.all_ids, tokens, counts)
    inputs.generated_ids = _appended(inputs.generated_ids, tokens, counts)


def _appended(known: Tensor | None, tokens: Tensor, counts: Tensor) -> Tensor | None:
    """The padding stays at the start of each row."""
    if known is None:
        return None
    joined = functional.pad(torch.cat((known, tokens), 1), (tokens.shape[1], 0), value=PADDING)
    places = torch.arange(known.shape[1] + tokens.shape[1], device=counts.device)
    return joined.gather(1, places + counts[:, None])
