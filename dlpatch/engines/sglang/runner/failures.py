"""Carries the rows from which no token can be drawn from SGLang's sampler to its scheduler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.sglang import compat
from dlpatch.engines.shared.requests import failures
from dlpatch.engines.shared.sampling import apply_bitmask
from dlpatch.env import logger
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.utils import EmbeddingBatchResult, GenerationBatchResult
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

__all__ = ["abort", "apply_grammars", "end_failed", "may_have_top_k", "sample", "set_aside_empty_rows"]

_CHECKED = "dlpatch_is_checked"


@dataclass
class _Step:
    #: The model's logits, if a grammar may need them.
    unpenalised: Tensor | None
    #: Each row's grammar, or None.
    grammars: Sequence[Any]
    has_top_k: bool
    no_token_left: Tensor | None = None


# SGLang's calls between the model runner, the grammars and the sampler have no room for this.
_step: ContextVar[_Step | None] = ContextVar("step", default=None)


def sample(draw: Callable[[], Tensor], logits: Tensor, sampling_info: SamplingBatchInfo) -> Tensor:
    """Returns the tokens of `draw`, with a key of `failures.MESSAGES` for each row that has none."""
    not_finite = failures.set_aside(logits)
    may_conflict = sampling_info.grammars and compat.may_have_penalties(sampling_info)
    step = _Step(
        logits.clone() if may_conflict else None, sampling_info.grammars, compat.has_top_k(sampling_info)
    )
    reset = _step.set(step)
    try:
        return failures.mark(draw(), not_finite, step.no_token_left)
    finally:
        _step.reset(reset)


def may_have_top_k() -> bool:
    """Says whether the batch that is being sampled may have a request with a top-k."""
    step = _step.get()
    return step is None or step.has_top_k


def apply_grammars(logits: Tensor, bitmask: Tensor) -> None:
    """Applies the mask. A grammar that is complete may end, although `min_new_tokens` has barred the end."""
    apply_bitmask(logits, bitmask)
    if (step := _step.get()) and step.unpenalised is not None:
        apply_bitmask(step.unpenalised, bitmask)
        has_grammar = upload([grammar is not None for grammar in step.grammars], logits.device)
        is_stuck = has_grammar & (logits.amax(-1) == -torch.inf)
        logits.copy_(torch.where(is_stuck[:, None], step.unpenalised, logits))


def set_aside_empty_rows(logits: Tensor, temperatures: Tensor) -> None:
    if step := _step.get():
        step.no_token_left = failures.set_aside(logits, temperatures)


def end_failed(batch: ScheduleBatch, result: GenerationBatchResult | EmbeddingBatchResult) -> None:
    """Has the scheduler abort each request that `sample` marked, and puts a real token in its place.

    Whoever first reads a result calls this. Later calls do nothing.
    """
    # The result of an embedding model has no tokens.
    if not isinstance(getattr(result, "next_token_ids", None), Tensor) or _CHECKED in vars(result):
        return
    vars(result)[_CHECKED] = True
    if result.copy_done is not None:
        result.copy_done.synchronize()
    tokens = result.next_token_ids
    if batch.is_prefill_only and (logits := result.logits_output.next_token_logits) is not None:
        tokens = failures.mark(tokens, failures.set_aside(logits).to(tokens.device))  # nothing was sampled
    # The scheduler is about to wait for the tokens in any case.
    result.next_token_ids = tokens = tokens.cpu()
    failed = {row: token for row, token in enumerate(tokens.tolist()) if token in failures.MESSAGES}
    if failed:
        result.next_token_ids = tokens = tokens.clone()
    for row, failure in failed.items():
        # With drafts, each request has several tokens.
        request = batch.reqs[row * len(batch.reqs) // len(tokens)]
        tokens[row] = min(request.eos_token_ids or [0])
        if request.finished() or request.is_retracted:
            continue  # the step was launched before the request left the batch
        is_unfinished_prompt = batch.forward_mode.is_extend() and request is batch.chunked_req
        if not is_unfinished_prompt:
            abort(request, failure)
        elif failure == failures.NOT_FINITE and compat.skips_chunks():
            request.skip_radix_cache_insert = True


def abort(request: Req, failure: int = failures.NOT_FINITE) -> None:
    """Has the scheduler end a request with one of `failures.MESSAGES`, and cache none of its tokens."""
    from sglang.srt.managers.scheduler import FINISH_ABORT

    if failure == failures.NOT_FINITE:
        logger.error("Request %s failed. %s", request.rid, failures.MESSAGES[failure])
    # Attention spreads a NaN to earlier tokens of its step, so even the prefix must not be used again. And a
    # step that is already launched caches another token than the one that the answer ends with.
    request.skip_radix_cache_insert = True
    request.to_finish = FINISH_ABORT(failures.MESSAGES[failure], HTTPStatus.BAD_REQUEST, "BadRequestError")
    request.grammar = None  # it would reject the token, and give that as the reason
