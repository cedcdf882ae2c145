"""Patches that sample with seeds, penalties and grammars, and need no Triton, sgl_kernel or compiler."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITH_STREAMS

if TYPE_CHECKING:
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from torch import Tensor

_GRAMMARS = "sglang.srt.constrained.xgrammar_backend"
_WHY_UNCOMPILED = "It is compiled on first use, which stalls every running request."
_WHY_BITMASK = "SGLang applies the mask with Triton or a kernel library, and refuses other devices."
_XGRAMMARS_FORMAT = "It only chooses a kernel. The format of the mask is xgrammar's."
_BITMASK_IN_TORCH = "SGLang applies the mask in plain torch on a platform without Triton."


@pack.replace(
    "sglang.srt.layers.sampler:multinomial_with_seed",
    reason="It hashes with Triton or sgl_kernel, and computes in float64, which not every device has.",
    remove_when="SGLang has a seeded draw in plain torch and float32.",
)
def draw_seeded(logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    from dlpatch.engines.shared import sampling

    return sampling.draw(active.context(), logprobs.float(), seed, positions)[:, None]


@pack.wrap(
    "sglang.srt.layers.sampler:top_k_top_p_min_p_sampling_from_probs_torch",
    order=-1,
    requires=WITH_STREAMS,
    reason="It assigns through masks and calls multinomial, and each of these waits for the device. The "
    "vendor may also have one op for top-p.",
    remove_when="SGLang's plain-torch sampler never waits for the device.",
)
def truncate_without_waiting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner import failures, sampling

    if not kwargs.get("return_filtered_probs"):
        probabilities, top_ks, *others = args
        top_ks = top_ks if failures.may_have_top_k() else None
        others.append(kwargs.get("max_top_k"))
        return sampling.sample_by_the_ops(active.context(), probabilities, top_ks, *others)
    # The mask of a request lists its tokens in their sorted order, which the op does not give.
    with sampling.SamplingWithoutWaits():
        return original(*args, **kwargs)


@pack.wrap(
    "sglang.srt.managers.scheduler:Scheduler.process_batch_result",
    order=-1,
    requires=WITH_STREAMS,
    reason="Without its overlap scheduler, SGLang reads the tokens and each kind of logprobs with a wait.",
    remove_when="SGLang always queues the copies of a result together.",
)
def download_at_once(original: Callable[..., Any], self: Scheduler, batch: ScheduleBatch, result: Any) -> Any:
    from sglang.srt.managers.utils import GenerationBatchResult

    from dlpatch.engines.shared.cuda import new_event

    if (
        isinstance(result, GenerationBatchResult)
        and result.copy_done is None
        and batch.forward_mode.is_decode()
    ):
        result.copy_done = new_event(active.context())
        result.copy_to_cpu(batch.return_logprob, batch.return_hidden_states)
    return original(self, batch, result)


@pack.build(
    "sglang.srt.sampling.penalties:apply_scaling_penalties",
    versions=">=1",
    reason=_WHY_UNCOMPILED,
    remove_when="A platform can switch off SGLang's use of torch.compile.",
)
@pack.build(
    "sglang.srt.sampling.penaltylib.repetition_penalty:apply_scaling_penalties",
    versions="<1",
    reason=_WHY_UNCOMPILED,
    remove_when="Releases before 1.0 leave the support window.",
)
def uncompiled_repetition_penalty(original: Callable[..., Any]) -> Any:
    return inspect.unwrap(original)


@pack.replace(
    f"{_GRAMMARS}:XGrammarGrammar.apply_vocab_mask",
    independent=_XGRAMMARS_FORMAT,
    reason=_WHY_BITMASK,
    remove_when=_BITMASK_IN_TORCH,
)
def mask_by_grammar(self: XGrammarGrammar, logits: Tensor, vocab_mask: Tensor) -> None:
    mask_by_backend(logits, vocab_mask)


@pack.replace(
    f"{_GRAMMARS}:XGrammarGrammarBackend.apply_vocab_mask",
    independent=_XGRAMMARS_FORMAT,
    reason=_WHY_BITMASK,
    remove_when=_BITMASK_IN_TORCH,
)
def mask_by_backend(logits: Tensor, vocab_mask: Tensor) -> None:
    from dlpatch.engines.sglang.runner.failures import apply_grammars

    apply_grammars(logits, vocab_mask)
