"""Applies vLLM's sampling options, in the order in which vLLM applies them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dlpatch.engines.shared import active, sampling
from dlpatch.engines.shared.requests import failures
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean import logprobs
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest, Sequence
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.outputs import LogprobsLists

__all__ = ["sample"]

_MINUS_INFINITY = float("-inf")
# Below this temperature vLLM takes a request for greedy.
_GREEDY_TEMPERATURE = 1e-5


class _Row(NamedTuple):
    """One row of the logits: the next token of `sequence`, supposing that `drafts` are accepted."""

    sequence: Sequence
    drafts: list[int]


def sample(
    requests: list[ScheduledRequest], logits: Tensor, grammars: GrammarOutput | None, logprobs_mode: str
) -> tuple[list[list[int]], LogprobsLists | None]:
    """Returns the new tokens of each request, and their logprobs.

    Drafts are accepted for as long as they equal what is sampled in their place. That keeps the
    distribution exact, and the tokens of a greedy or seeded request what they are without speculation.
    A request from whose row nothing can be drawn gets a key of `failures.MESSAGES` as its last token.
    """
    rows = [
        _Row(request.sequence, request.drafts[:depth])
        for request in requests
        for depth in range(request.num_samples)
    ]
    logits = logits.float()
    not_finite = failures.set_aside(logits)
    if grammars is not None:
        _apply_grammars(logits, requests, grammars)
    wants_logprobs = any(row.sequence.params.num_logprobs is not None for row in rows)
    scored = logits.clone() if wants_logprobs and logprobs_mode.startswith("raw") else logits
    adjusted = [index for index, row in enumerate(rows) if _has_adjustments(row.sequence.params)]
    for index in adjusted:
        _adjust(logits[index], rows[index])
    no_token_left = failures.set_aside(logits) if adjusted or grammars is not None else None
    chosen = failures.mark(_choose(logits, rows), not_finite, no_token_left).tolist()

    sampled, first = [], 0
    for request in requests:
        accepted = 0
        while accepted < len(request.drafts) and chosen[first + accepted] == request.drafts[accepted]:
            accepted += 1
        sampled.append(chosen[first : first + min(accepted + 1, request.num_samples)])
        first += request.num_samples
    return sampled, logprobs.of_samples(requests, sampled, scored, logprobs_mode) if wants_logprobs else None


def _apply_grammars(logits: Tensor, requests: list[ScheduledRequest], grammars: GrammarOutput) -> None:
    rows_of, first = {}, 0
    for request in requests:
        rows_of[request.sequence.id] = range(first, first + request.num_samples)
        first += request.num_samples
    groups = [rows_of[request_id] for request_id in grammars.structured_output_request_ids]
    masks = compat.grammar_masks_by_row(grammars.grammar_bitmask, [len(rows) for rows in groups])
    index = torch.tensor([row for rows in groups for row in rows], device=logits.device)
    constrained = logits[index]
    sampling.apply_bitmask(constrained, torch.tensor(masks, device="cpu"))
    logits[index] = constrained


def _has_adjustments(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1
        or params.frequency_penalty
        or params.presence_penalty
        or params.allowed_token_ids
        or params.logit_bias
        or params.min_tokens
        or params.bad_words_token_ids
    )


def _adjust(logits: Tensor, row: _Row) -> None:
    device = logits.device
    sequence, params = row.sequence, row.sequence.params
    prompt = sequence.tokens[: sequence.prompt_length]
    output = sequence.tokens[sequence.prompt_length :] + [max(draft, 0) for draft in row.drafts]
    if params.allowed_token_ids:
        logits += torch.full_like(logits, _MINUS_INFINITY).scatter_(
            0, upload(params.allowed_token_ids, device), 0
        )
    if params.logit_bias:
        biases = upload(list(params.logit_bias.values()), device, logits.dtype)
        logits[upload(list(params.logit_bias), device)] += biases
    sampling.penalise(
        logits, prompt, output, params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    )
    words = filter(None, params.bad_words_token_ids or ())
    _ban(logits, [word[-1] for word in words if _ends_with(output, word[:-1])])
    if len(output) < params.min_tokens:
        with_ends = logits.clone() if params.structured_outputs else None
        _ban(logits, params.all_stop_token_ids)
        if with_ends is not None:
            # A grammar that is complete allows only an end, which `min_tokens` must then not hold back.
            logits.copy_(torch.where(logits.amax() > _MINUS_INFINITY, logits, with_ends))


def _ban(logits: Tensor, tokens: Iterable[int]) -> None:
    if banned := [token for token in tokens if 0 <= token < len(logits)]:
        logits.scatter_(0, upload(banned, logits.device), _MINUS_INFINITY)


def _ends_with(tokens: list[int], tail: list[int]) -> bool:
    return not tail or tokens[-len(tail) :] == tail


def _choose(logits: Tensor, rows: list[_Row]) -> Tensor:
    """Returns a token for each row. It leaves in `logits` what the random rows were drawn from."""
    random_rows = [
        index for index, row in enumerate(rows) if row.sequence.params.temperature >= _GREEDY_TEMPERATURE
    ]
    chosen = sampling.argmax(logits)
    if random_rows:
        drawing = [rows[index] for index in random_rows]
        params = [row.sequence.params for row in drawing]
        index = upload(random_rows, logits.device)
        scaled = logits[index] / upload([[p.temperature] for p in params], logits.device, logits.dtype)
        overflowed = failures.set_aside(scaled)
        scaled = _truncate(scaled, params)
        logits.index_copy_(0, index, scaled)
        positions = [len(each.tokens) + len(drafts) for each, drafts in drawing]
        seeds = [(row.sequence.seed + 2**63) % 2**64 - 2**63 for row in drawing]
        drawn = sampling.draw(active.context(), scaled, *upload([seeds, positions], logits.device))
        # Writing by an index is slower than reading by one, on some devices by far.
        places = {row: len(rows) + place for place, row in enumerate(random_rows)}
        sources = upload([places.get(row, row) for row in range(len(rows))], logits.device)
        chosen = torch.cat((chosen, torch.where(overflowed, failures.NO_TOKEN_LEFT, drawn)))[sources]
    return chosen


def _truncate(logits: Tensor, params: list[SamplingParams]) -> Tensor:
    device, width = logits.device, logits.shape[-1]
    if any(p.min_p for p in params):
        sampling.keep_min_p(logits, upload([p.min_p for p in params], device, torch.float32))
    counts = [p.top_k if 0 < p.top_k < width else width for p in params]
    max_k = max((count for count in counts if count < width), default=None)
    top_k = upload(counts, device, torch.int32) if max_k else None
    top_p = (
        upload([p.top_p for p in params], device, torch.float32) if any(p.top_p < 1 for p in params) else None
    )
    return sampling.truncate(active.context(), logits, top_k, top_p, max_k)
