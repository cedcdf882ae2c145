"""Logprobs in vLLM's form: a row holds the token itself, then the alternatives that were asked for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from dlpatch.engines.vllm.runner.sequences import Part

# A long prompt's logits are made in pieces, since each row is as wide as the vocabulary.
_ROWS_A_PIECE = 256


def of_answers(parts: list[Part], answers: list[list[int]], logits: Tensor, mode: str) -> LogprobsLists:
    """`logits` has a row for each sample of each part, whether or not the drafts before it were accepted."""
    rows: list[int] = []
    tokens: list[int] = []
    named: list[list[int] | None] = []
    starts, first, count = [], 0, 0
    for part, answer in zip(parts, answers, strict=True):
        params = part.sequence.params
        starts.append(len(rows))
        if params.num_logprobs is not None:
            rows += range(first, first + len(answer))
            tokens += answer
            named += [params.logprob_token_ids] * len(answer)
            count = max(count, _resolve(params.num_logprobs, logits), len(params.logprob_token_ids or ()))
        first += part.samples
    wanted = logits[torch.tensor(rows, device=logits.device)]
    return _score(wanted, tokens, count, mode, named).tolists([*starts, len(rows)])


def of_prompts(
    parts: list[Part], hidden: Tensor, compute_logits: Callable[[Tensor], Tensor], mode: str
) -> dict[str, LogprobsTensors]:
    """Scores this step's share of each prompt that asks for it, and returns those that are now complete."""
    complete = {}
    for part in parts:
        sequence = part.sequence
        # A request that resumes after preemption has had its prompt's logprobs.
        if sequence.params.prompt_logprobs is None or len(sequence.tokens) > sequence.prompt_length:
            continue
        if part.start == 0:
            sequence.prompt_logprobs.clear()
        following = sequence.tokens[part.start + 1 : part.start + 1 + len(part.tokens)]
        for first in range(0, len(following), _ROWS_A_PIECE):
            tokens = following[first : first + _ROWS_A_PIECE]
            logits = compute_logits(hidden[part.row + first :][: len(tokens)]).float()
            count = _resolve(sequence.params.prompt_logprobs, logits)
            sequence.prompt_logprobs.append(_score(logits, tokens, count, mode, []))
        if part.samples and sequence.prompt_logprobs:
            columns = zip(*(piece[:3] for piece in sequence.prompt_logprobs), strict=True)
            complete[sequence.id] = LogprobsTensors(*map(torch.cat, columns))
            sequence.prompt_logprobs.clear()
    return complete


def _resolve(count: int, logits: Tensor) -> int:
    """-1 asks for the whole vocabulary."""
    return logits.shape[-1] if count < 0 else min(count, logits.shape[-1])


def _score(
    logits: Tensor, tokens: list[int], count: int, mode: str, named: list[list[int] | None]
) -> LogprobsTensors:
    """A row in `named` lists the alternatives to report in place of the likeliest."""
    own = torch.tensor(tokens, device=logits.device)[:, None]
    ids = torch.cat((own, logits.topk(count).indices), -1)
    for row, alternatives in enumerate(named):
        if alternatives:
            ids[row, 1 : 1 + len(alternatives)] = torch.tensor(alternatives, device=logits.device)
    scores = logits if mode.endswith("logits") else logits.log_softmax(-1)
    ranks = (logits >= logits.gather(-1, own)).sum(-1)
    return LogprobsTensors(ids.int().cpu(), scores.gather(-1, ids).cpu(), ranks.int().cpu())
