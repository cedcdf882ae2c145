"""Lets the host prepare a step while the device runs the one before. It waits only for the sampled tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.runner.lengths import CountedLengths, counted

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import SamplingInputs
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent, BatchedOutputs
    from lmdeploy.pytorch.messages import SchedulerSequence
    from lmdeploy.pytorch.model_inputs import ModelInputs

_ENGINE = "lmdeploy.pytorch.engine"
_AGENT = f"{_ENGINE}.model_agent:BaseModelAgent"
# A key in the dict that the scheduler sends to the worker for each sequence of a step.
_LENGTHS = "dlpatch_lengths"
_ON_THE_DEVICE = (
    "Kernels take lengths from the host, and reading them from the device waits for the last step."
)
_ON_THE_HOST = "A step's context has its lengths on the host."


@pack.wrap(
    f"{_ENGINE}.inputs_maker:InputsMakerAsync._make_forward_inputs",
    reason=_ON_THE_DEVICE,
    remove_when=_ON_THE_HOST,
)
def send_lengths(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    step = original(*args, **kwargs)
    if step is None or not step["running"]:
        return step
    running: list[SchedulerSequence] = step["running"]
    sampling: SamplingInputs = step["sampling_inputs"]
    inputs: ModelInputs | None = step["inputs"]
    if inputs is None:
        # The sequence itself may not have the last step's token yet, so the count goes by what was sent.
        news, totals = [1] * len(running), [vars(seq)[_LENGTHS] + 1 for seq in running]
    else:
        news, totals = inputs.seq_length.tolist(), (inputs.history_lengths + inputs.seq_length).tolist()
    # Under a sliding window, the lengths leave out the blocks that were dropped.
    dropped = (inputs or step["delta"]).num_ignored_history.tolist()
    for seq, context, new, total, gone in zip(
        running, sampling.session_ctx, news, totals, dropped, strict=True
    ):
        vars(seq)[_LENGTHS], context[_LENGTHS] = total, (new, total - gone)
    return step


@pack.wrap(f"{_AGENT}._async_step", versions=">=0.12", reason=_ON_THE_DEVICE, remove_when=_ON_THE_HOST)
@pack.wrap(
    f"{_AGENT}._async_step_background",
    versions="<0.12",
    reason=_ON_THE_DEVICE,
    remove_when="lmdeploy 0.11 is no longer supported.",
)
async def receive_lengths(original: Callable[..., Any], *args: Any, **step: Any) -> Any:
    sampling: SamplingInputs | None = step.get("sampling_inputs")
    contexts = (sampling and sampling.session_ctx) or ()
    sent = [context[_LENGTHS] for context in contexts if _LENGTHS in context]
    counted.set(CountedLengths([new for new, _ in sent], [total for _, total in sent]) if sent else None)
    return await original(*args, **step)


@pack.wrap(
    f"{_AGENT}._push_output",
    order=1,
    requires={"has_streams": "yes", "has_pinned_memory": "yes"},
    reason="After the wait for a step, each tensor of its output is copied with a wait of its own.",
    remove_when="lmdeploy queues these copies with the step.",
)
def download_with_step(
    original: Callable[[Any, Any], None], self: BaseModelAgent, output: BatchedOutputs
) -> None:
    from dlpatch.engines.shared.cuda import CopiesWithoutWaiting

    # A prompt's logits may take gigabytes, which torch would keep pinned for ever.
    if output.logits is None:
        with CopiesWithoutWaiting():
            output = output.to_cpu()
    original(self, output)
