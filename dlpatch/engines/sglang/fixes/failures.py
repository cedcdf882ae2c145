"""Patches that fail only the request for which no token can be drawn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.layers.sampler import Sampler
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.utils import EmbeddingBatchResult, GenerationBatchResult
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

_REMOVE_WHEN = "SGLang aborts a request whose row of the logits has no distribution."


@pack.wrap(
    "sglang.srt.model_executor.model_runner:ModelRunner.sample",
    reason="Logits that are not finite give a greedy request token 0, and end the server otherwise.",
    remove_when=_REMOVE_WHEN,
)
def mark_failed_rows(
    original: Callable[..., Any],
    self: ModelRunner,
    logits_output: LogitsProcessorOutput,
    forward_batch: ForwardBatch,
    **kwargs: Any,
) -> Any:
    from dlpatch.engines.sglang.runner import failures

    draw = partial(original, self, logits_output, forward_batch, **kwargs)
    return failures.sample(draw, logits_output.next_token_logits, forward_batch.sampling_info)


@pack.wrap(
    "sglang.srt.layers.sampler:Sampler.forward",
    reason="Options that together rule out every token, or that overflow a score, do the same.",
    remove_when=_REMOVE_WHEN,
)
def find_empty_rows(
    original: Callable[..., Any],
    self: Sampler,
    logits_output: LogitsProcessorOutput,
    sampling_info: SamplingBatchInfo,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from dlpatch.engines.sglang.runner import failures

    failures.set_aside_empty_rows(logits_output.next_token_logits, sampling_info.temperatures)
    return original(self, logits_output, sampling_info, *args, **kwargs)


@pack.wrap(
    "sglang.srt.managers.scheduler:Scheduler.process_batch_result",
    reason="The scheduler would end such a request as if the model had stopped, and cache its NaNs.",
    remove_when=_REMOVE_WHEN,
)
def end_failed_requests(
    original: Callable[..., Any],
    self: Scheduler,
    batch: ScheduleBatch,
    result: GenerationBatchResult | EmbeddingBatchResult,
) -> Any:
    from dlpatch.engines.sglang.runner import failures

    failures.end_failed(batch, result)
    return original(self, batch, result)
