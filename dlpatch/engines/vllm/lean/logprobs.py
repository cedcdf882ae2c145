"""Logprobs in vLLM's form: a row holds the token itself, then the alternatives that were asked for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest

__all__ = ["of_prompts", "of_samples"]

# A long prompt's logits are made in pieces, since each row is as wide as the vocabulary.
_ROWS_AT_ONCE = 256


def of_samples(
    requests: list[ScheduledRequest], sampled: list[list[int]], logits: Tensor, mode: str
) -> LogprobsLists:
    """Returns the logprobs of the sampled tokens. `logits` also has the rows that follow rejected drafts."""
    rows: list[int] = []
    tokens: list[int] = []
    named_tokens: list[list[int] | None] = []
    starts, first, count = [], 0, 0
    for request, new_tokens in zip(requests, sampled, strict=True):
        params = request.sequence.params
        starts.append(len(rows))
        if params.num_logprobs is not None:
            rows += range(first, first + len(new_tokens))
            tokens += [max(token, 0) for token in new_tokens]  # a failure has no logprob
            named_tokens += [params.logprob_token_ids] * len(new_tokens)
            count = max(count, _resolve(params.num_logprobs, logits), len(params.logprob_token_ids or ()))
        first += request.num_samples
    wanted = logits[torch.tensor(rows, device=logits.device)]
    return _score(wanted, tokens, count, mode, named_tokens).tolists([*starts, len(rows)])


def of_prompts(
    requests: list[ScheduledRequest],
    hidden_states: Tensor,
    compute_logits: Callable[[Tensor], Tensor],
    mode: str,
) -> dict[str, LogprobsTensors]:
    """Scores this step's prompt tokens if asked, and returns the logprobs of the prompts that have ended."""
    complete = {}
    for request in requests:
        sequence = request.sequence
        # A request that resumes after preemption has had its prompt's logprobs.
        if sequence.params.prompt_logprobs is None or len(sequence.tokens) > sequence.prompt_length:
            continue
        if request.num_cached_tokens == 0:
            sequence.prompt_logprobs.clear()
        start = compat.PROMPT_LOGPROB_START.read(sequence.params) or 0
        skipped = max(start - request.num_cached_tokens, 0)
        next_tokens = sequence.tokens[request.num_cached_tokens + skipped + 1 : request.kv_len + 1]
        states = hidden_states[request.first_row + skipped :]
        for first in range(0, len(next_tokens), _ROWS_AT_ONCE):
            tokens = next_tokens[first : first + _ROWS_AT_ONCE]
            logits = compute_logits(states[first : first + len(tokens)]).float()
            count = _resolve(sequence.params.prompt_logprobs, logits)
            sequence.prompt_logprobs.append(_score(logits, tokens, count, mode, []))
        if request.num_samples and sequence.prompt_logprobs:
            columns = zip(*(piece[:3] for piece in sequence.prompt_logprobs), strict=True)
            complete[sequence.id] = LogprobsTensors(*map(torch.cat, columns))
            sequence.prompt_logprobs.clear()
    return complete


def _resolve(count: int, logits: Tensor) -> int:
    """Returns the number of alternatives to report. A count of -1 asks for the whole vocabulary."""
    return logits.shape[-1] if count < 0 else min(count, logits.shape[-1])


def _score(
    logits: Tensor, tokens: list[int], count: int, mode: str, named_tokens: list[list[int] | None]
) -> LogprobsTensors:
    """Scores each token and `count` alternatives: those in the row of `named_tokens`, or the likeliest."""
    token_ids = torch.tensor(tokens, device=logits.device)[:, None]
    ids = torch.cat((token_ids, logits.topk(count).indices), -1)
    for row, alternatives in enumerate(named_tokens):
        if alternatives:
            ids[row, 1 : 1 + len(alternatives)] = torch.tensor(alternatives, device=logits.device)
    scores = logits if mode.endswith("logits") else logits.log_softmax(-1)
    ranks = (logits >= logits.gather(-1, token_ids)).sum(-1)
    return LogprobsTensors(ids.int().cpu(), scores.gather(-1, ids).cpu(), ranks.int().cpu())
