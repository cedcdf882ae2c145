"""Patches for the overlap scheduler, which launches a step before the host has the tokens of the last."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.conditions import WITH_STREAMS

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.utils import GenerationBatchResult

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RESULTS = "sglang.srt.managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
_BEFORE_1_0 = "Releases before 1.0 leave the support window."
_ABORTS = "SGLang aborts a request whose row of the logits has no distribution."
_WHY_GRAMMAR = "A grammar would be given the mark of a failed row as its token."
_WHY_CHUNK = "A chunk would enter the prefix cache before the host knows that it has left NaNs there."

pack.uses(f"{_SCHEDULER}.result_queue", versions="<1")


def _overlaps() -> bool:
    from sglang.srt.runtime_context import get_schedule

    return not get_schedule().disable_overlap_schedule


@pack.wrap(
    f"{_SCHEDULER}.init_overlap",
    requires=WITH_STREAMS,
    reason="Only on CUDA does the scheduler's stream wait before it rewrites the tables that a step reads.",
    remove_when="SGLang orders its two streams on every device.",
)
def one_stream(original: Callable[..., None], self: Scheduler) -> None:
    original(self)
    if _overlaps():
        # The host still runs ahead. It waits only for an event, which is recorded before the next step.
        self.schedule_stream = self.copy_stream = self.forward_stream
        self.copy_stream_ctx = self.device_module.stream(self.forward_stream)


@pack.wrap(
    f"{_SCHEDULER}._relay_forward_payload",
    reason="The next step would look up the mark of a failed row as a token, and end the server.",
    remove_when=_ABORTS,
)
def relay_real_tokens(
    original: Callable[..., None],
    self: Scheduler,
    batch: ScheduleBatch,
    future_indices: Any,
    batch_result: GenerationBatchResult,
) -> None:
    marked: Any = batch_result.next_token_ids
    if _overlaps() and batch_result.has_sampled_token_ids and batch_result.next_draft_input is None:
        batch_result.next_token_ids = marked.clamp(min=0)
    original(self, batch, future_indices, batch_result)
    batch_result.next_token_ids = marked


@pack.wrap(f"{_RESULTS}.resolve_output_ids", versions=">=1", reason=_WHY_GRAMMAR, remove_when=_ABORTS)
@pack.wrap(f"{_RESULTS}.advance_grammar_fsm", versions="<1", reason=_WHY_GRAMMAR, remove_when=_BEFORE_1_0)
def fail_before_grammar(
    original: Callable[..., Any], self: Any, result: GenerationBatchResult, batch: ScheduleBatch
) -> Any:
    from dlpatch.engines.sglang.runner import failures

    failures.end_failed(batch, result)
    return original(self, result, batch)


@pack.wrap(f"{_SCHEDULER}.get_next_batch_to_run", versions=">=1", reason=_WHY_CHUNK, remove_when=_ABORTS)
@pack.wrap(
    f"{_SCHEDULER}.get_next_disagg_prefill_batch_to_run",
    versions=">=1",
    reason=_WHY_CHUNK,
    remove_when=_ABORTS,
)
def fail_before_caching(original: Callable[..., Any], self: Scheduler, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner import failures

    if self.chunked_req is not None:
        for step in self.inflight_steps:
            if step.batch.chunked_req is self.chunked_req:
                failures.end_failed(step.batch, step.result)
    return original(self, *args, **kwargs)


@pack.wrap(
    f"{_SCHEDULER}.should_process_last_batch_early",
    versions=">=1",
    reason="A sequence would outgrow LongRoPE's first set of angles by a token that the host has not seen.",
    remove_when="SGLang computes such a sequence again.",
)
def settle_at_rope_switch(
    original: Callable[..., bool], self: Scheduler, last_batch: ScheduleBatch | None
) -> bool:
    from dlpatch.engines.sglang.fixes.rotary import is_at_switch

    return original(self, last_batch) or (last_batch is not None and is_at_switch(self, last_batch))


@pack.wrap(
    f"{_SCHEDULER}.get_next_batch_to_run",
    versions="<1",
    reason="Penalties and custom processors would miss the newest token. LongRoPE's switch and a chunk's "
    "NaNs would be seen a step too late.",
    remove_when=_BEFORE_1_0,
)
def settle_before_scheduling(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.fixes.rotary import is_at_switch

    last = self.last_batch
    if not (last and _overlaps() and self.result_queue):
        return original(self, *args, **kwargs)
    chunked = last.chunked_req if last.forward_mode.is_extend() else None
    info = last.sampling_info
    reads_tokens = info and (info.penalizer_orchestrator.is_required or info.has_custom_logit_processor)
    if not (chunked or reads_tokens or is_at_switch(self, last)):
        return original(self, *args, **kwargs)
    batch, result = self.result_queue.popleft()
    batch.chunked_req = chunked
    self.process_batch_result(batch, result)
    plan = original(self, *args, **kwargs)
    # The loop takes this to mean that no result is left to process.
    self.last_batch = None
    return plan
