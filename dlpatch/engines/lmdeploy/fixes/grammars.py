"""Keeps each response format in step with its answer, and its faults away from other requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.env import logger

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.guided_process import GuidedDecodingManager
    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor

# Keys in the dict that the scheduler sends to the worker for each sequence of a step.
_ANSWER, _BROKEN = "dlpatch_answer", "dlpatch_broken_grammar"
_RUNS_AHEAD = (
    "A grammar advances by every sampled token, also by those that are dropped after a chunk of the prompt "
    "or at a preemption. The answer then lacks a part."
)
_KEPT_ONLY = "Only the tokens of the answer advance a grammar."


@pack.wrap(
    "lmdeploy.pytorch.engine.inputs_maker:InputsMakerAsync._make_forward_inputs",
    reason=_RUNS_AHEAD,
    remove_when=_KEPT_ONLY,
)
def send_answers_to_grammars(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    step = original(*args, **kwargs)
    # A token is only ever dropped before a prefill, and then the scheduler knows the whole answer.
    if compat.step_is_prefill(step):
        for seq, context in zip(step["running"], step["sampling_inputs"].session_ctx, strict=True):
            if seq.sampling_param.response_format:
                context[_ANSWER] = seq.generated_ids.tolist()
    return step


@pack.wrap(
    "lmdeploy.pytorch.engine.guided_process:GuidedDecodingManager.get_processors",
    reason=f"{_RUNS_AHEAD} Also, a format that does not compile ends the engine's loop.",
    remove_when=_KEPT_ONLY,
)
def rewind_grammars(
    original: Callable[..., Any], self: GuidedDecodingManager, session_ctx: Any, response_formats: Any
) -> Any:
    matchers = {}
    for row, response_format in enumerate(response_formats):
        if not response_format:
            continue
        context = session_ctx[row]
        try:
            matcher = original(self, [context], [response_format]).get(0)
        except Exception:
            logger.exception("The response format of session %s does not compile.", context["session_id"])
            context[_BROKEN] = True
            continue
        if matcher is not None:
            matchers[row] = matcher
            if _ANSWER in context:
                matcher.reset()
                for token in context[_ANSWER]:
                    matcher.accept_token(token)
    return matchers


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:FusedLogitsProcessor.__call__",
    reason="When a grammar is complete, min_new_tokens bans the only token that it allows. Also, a request "
    "whose grammar did not compile must not be answered without it.",
    remove_when="min_new_tokens gives way to a complete grammar.",
)
async def end_complete_grammars(original: Callable[..., Any], self: FusedLogitsProcessor, scores: Any) -> Any:
    import torch
    from lmdeploy.pytorch.engine.logits_process import _process_bad_words_

    inputs = self.sampling_inputs
    if self.guided_processors and inputs.stop_words is not None:
        self.sampling_inputs = replace(inputs, stop_mask=torch.zeros_like(inputs.stop_mask))
        scores, logprobs = await original(self, scores)
        self.sampling_inputs = inputs
        too_early = inputs.stop_mask & (inputs.num_ignore_eos > 0)[:, None]
        held_back = _process_bad_words_(scores.clone(), inputs.stop_words, too_early)
        can_go_on = held_back.amax(-1, keepdim=True) > -torch.inf
        scores.copy_(held_back.where(can_go_on, scores))
    else:
        scores, logprobs = await original(self, scores)
    for row, context in enumerate(inputs.session_ctx or ()):
        if _BROKEN in context:
            scores[row] = -torch.inf
    return scores, logprobs
