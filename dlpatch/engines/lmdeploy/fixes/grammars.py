"""Keeps each response format in step with its answer, and its faults away from other requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITH_STREAMS
from dlpatch.env import logger

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.guided_process import GuidedDecodingManager
    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent, BatchedOutputs
    from torch import Tensor

# Keys in the dict that the scheduler sends to the worker for each sequence of a step.
_ANSWER, _BROKEN = "dlpatch_answer", "dlpatch_broken_grammar"
_RUNS_AHEAD = (
    "A grammar advances by every sampled token, also by those that are dropped after a chunk of the prompt "
    "or at a preemption. The answer then lacks a part."
)
_KEPT_ONLY = "Only the tokens of the answer advance a grammar."
_READS_AT_ONCE = (
    "A grammar waits for each token at once, so the device idles until the next step is launched."
)
_READS_OUTPUT = "A grammar advances by the step's output, before the next mask is made."
_AGENT = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent"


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


@pack.replace(
    "lmdeploy.pytorch.engine.guided_process:GuidedDecodingManager.apply_batched_bitmap",
    independent="It only chooses a kernel. The format of the mask is xgrammar's.",
    requires=WITH_STREAMS,
    reason="On a card, the logits go to the host and back, or xgrammar launches a kernel for NVIDIA's GPUs.",
    remove_when="lmdeploy applies a grammar's mask in plain torch.",
)
def mask_on_device(self: GuidedDecodingManager, logits: Tensor, guided_bitmask: Tensor) -> None:
    from dlpatch.engines.shared.sampling import apply_bitmask

    apply_bitmask(logits, guided_bitmask)


class _Grammars:
    """The grammars of the last step that was sampled, until they have taken its tokens."""

    def __init__(self, matchers: dict[int, Any]) -> None:
        self.matchers = matchers
        self.tokens: Any = None
        self.arrived: Any = None

    async def advance(self) -> None:
        import asyncio

        while not self.arrived.query():
            await asyncio.sleep(0)
        tokens = self.tokens.tolist()
        for row, matcher in self.matchers.items():
            # A negative token stands for a failure.
            if tokens[row] >= 0 and not matcher.is_terminated():
                matcher.accept_token(tokens[row])


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:FusedLogitsProcessor.__call__",
    order=-2,
    reason=_READS_AT_ONCE,
    remove_when=_READS_OUTPUT,
)
async def hold_grammars_back(original: Callable[..., Any], self: FusedLogitsProcessor, scores: Any) -> Any:
    processed = await original(self, scores)
    if self.guided_processors:
        vars(self.guided_decoding_manager)["_dlpatch_due"] = _Grammars(self.guided_processors)
        self.guided_processors = {}
    return processed


def _due_grammars(agent: BaseModelAgent) -> _Grammars | None:
    manager = agent.guided_decoding_manager
    return vars(manager).get("_dlpatch_due") if manager else None


@pack.wrap(f"{_AGENT}._push_output", order=2, reason=_READS_AT_ONCE, remove_when=_READS_OUTPUT)
def keep_tokens_for_grammars(
    original: Callable[[Any, Any], None], self: BaseModelAgent, output: BatchedOutputs
) -> None:
    from dlpatch.engines.shared.cuda import new_event

    if (due := _due_grammars(self)) and due.tokens is None:
        context = active.context()
        may_run_late = context.capabilities.streams and context.capabilities.pinned_memory
        due.tokens = output.next_token_ids.to("cpu", non_blocking=may_run_late)
        # The engine's own event follows at once, so a wait for either serves both.
        due.arrived = new_event(context)
        due.arrived.record()
    original(self, output)


@pack.wrap(f"{_AGENT}.async_sampling_logits", reason=_READS_AT_ONCE, remove_when=_READS_OUTPUT)
async def advance_grammars(
    original: Callable[..., Any], self: BaseModelAgent, *args: Any, **kwargs: Any
) -> Any:
    if due := _due_grammars(self):
        manager: Any = self.guided_decoding_manager
        del vars(manager)["_dlpatch_due"]
        await due.advance()
    return await original(self, *args, **kwargs)
