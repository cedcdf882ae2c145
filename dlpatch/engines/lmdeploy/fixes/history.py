"""Gives each request's sampling its own tokens: all of them, and none that its neighbours bring.

lmdeploy pads the token ids of a batch to one length, and prepares a step before the last one has ended.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.logits_processors import LogitBias, Penalties
from dlpatch.env import logger

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor, SamplingInputs
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent
    from lmdeploy.pytorch.messages import SchedulerSequence
    from lmdeploy.pytorch.model_inputs import ModelInputsDelta
    from lmdeploy.pytorch.strategies.ar import ARStrategyFactory
    from lmdeploy.pytorch.strategies.ar.sampling import ARSamplingStrategy
    from torch import Tensor

_PADDING = -1
_FACTORY = "lmdeploy.pytorch.strategies.ar:ARStrategyFactory"
_LOGITS = "lmdeploy.pytorch.engine.logits_process"
_PADDED = "Beside a longer request, a row of token ids is padded with BOS, which then counts as generated."
_UNPADDED = "lmdeploy masks the padding."


pack.uses("lmdeploy.pytorch.strategies.ar.sampling:ARSamplingStrategy.pad_token_id")
pack.uses("lmdeploy.pytorch.strategies.ar.step_inputs:ARStepInputs._pad_token_id", versions=">=0.13")


@pack.wrap(f"{_FACTORY}.build_sampling_strategy", reason=_PADDED, remove_when=_UNPADDED)
@pack.wrap(f"{_FACTORY}.build_step_inputs", versions=">=0.13", reason=_PADDED, remove_when=_UNPADDED)
def mark_padding(original: Callable[[Any], Any], self: ARStrategyFactory) -> Any:
    from lmdeploy.pytorch.strategies.ar.sampling import ARSamplingStrategy

    built = original(self)
    vars(built)["pad_token_id" if isinstance(built, ARSamplingStrategy) else "_pad_token_id"] = _PADDING
    return built


@pack.wrap(f"{_LOGITS}:_process_repetition_penalty_", reason=_PADDED, remove_when=_UNPADDED)
def penalise_own_tokens(original: Callable[..., Any], scores: Any, input_ids: Any, penalty: Any) -> Any:
    if not input_ids.shape[1]:
        return scores
    # A token that is there twice is penalised once, so any of the row's own can stand for the padding.
    own = input_ids.amax(1, keepdim=True)
    token_ids = input_ids.where(input_ids != _PADDING, own.clamp(min=0))
    return original(scores, token_ids, penalty.masked_fill(own[:, 0] == _PADDING, 1))


@pack.wrap(
    f"{_LOGITS}:_apply_custom_logits_processors",
    reason=f"{_PADDED} Also, an error in one request's processor ends the engine's loop.",
    remove_when=_UNPADDED,
)
def process_own_tokens(
    original: Callable[..., Any], batched_logits_processors: Any, all_ids: Any, logits: Any
) -> Any:
    for row, processors in enumerate(batched_logits_processors):
        if processors:
            token_ids = all_ids[row]
            # Dropping the padding waits for the device, so only a user's own processor pays for it.
            if not all(isinstance(each, LogitBias | Penalties) for each in processors):
                token_ids = token_ids[token_ids != _PADDING]
            try:
                original([processors], [token_ids], logits[row : row + 1])
            except Exception:
                logger.exception("A logits processor has failed, and so does its request.")
                logits[row] = float("-inf")
    return logits


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._get_inputs_from_delta",
    versions=">=0.12.2",
    reason="The repetition penalty and the count of n-grams miss the newest token, unless another request's "
    "prefill has come between two steps.",
    remove_when="The generated ids include the newest token.",
)
def penalise_newest_token(
    original: Callable[..., Any],
    self: BaseModelAgent,
    delta: ModelInputsDelta,
    sampling_inputs: SamplingInputs,
) -> Any:
    import torch

    # The offsets are the lengths of the sequences: first as the scheduler knew them, then as they are.
    known_lengths = sampling_inputs.random_offsets
    inputs, *_, sampling = prepared = original(self, delta, sampling_inputs)
    if (known := sampling.generated_ids) is not None:
        newest = inputs.input_ids.T
        sampling.generated_ids = torch.where(
            (sampling.random_offsets > known_lengths)[:, None],
            torch.cat((known, newest), 1),
            torch.cat((torch.full_like(newest, _PADDING), known), 1),
        )
    return prepared


@pack.wrap(
    "lmdeploy.pytorch.strategies.ar.sampling:ARSamplingStrategy.make_sampling_inputs",
    reason="min_new_tokens is enforced twice, and once by a count that lags. So an answer gets more tokens "
    "than that, unless another request's prefill comes between two steps.",
    remove_when="Only the worker's count enforces min_new_tokens.",
)
def count_min_tokens_once(
    original: Callable[[Any, Any], Any], self: ARSamplingStrategy, seqs: list[SchedulerSequence]
) -> Any:
    inputs = original(self, seqs)
    for row, seq in enumerate(seqs):
        # The stop tokens come after the request's own bad words.
        if seq.sampling_param.min_new_tokens and inputs.bad_mask is not None:
            inputs.bad_mask[row, len(seq.sampling_param.bad_words) :] = False
    return inputs


@pack.wrap(
    f"{_LOGITS}:FusedLogitsProcessor.__call__",
    versions=">=0.12.2",
    order=-1,
    reason="N-grams are compared as floats, so close ids count as equal. The greatest size in a batch delays "
    "the others, and a huge size or a neighbour with ignore_eos ends the engine's loop.",
    remove_when="lmdeploy counts the n-grams of each request by itself, as integers.",
)
async def count_own_ngrams(original: Callable[..., Any], self: FusedLogitsProcessor, scores: Any) -> Any:
    inputs = self.sampling_inputs
    if not inputs.max_repetition_ngram_size:
        return await original(self, scores)
    self.sampling_inputs = replace(inputs, max_repetition_ngram_size=0)
    scores, logprobs = await original(self, scores)
    self.sampling_inputs = inputs
    if inputs.stop_words is not None:
        stops = inputs.stop_words[:, :1]
        ends = (_repeating_rows(inputs) & (inputs.num_ignore_eos <= 0))[:, None] & (stops >= 0)
        stops = stops.clamp(min=0)
        scores.masked_fill_(ends, float("-inf"))
        scores.scatter_(1, stops, scores.gather(1, stops).masked_fill_(ends, 0))
    return scores, logprobs


def _repeating_rows(inputs: SamplingInputs) -> Tensor:
    """Returns which rows have a last n-gram that has reached its threshold. Their padding comes first."""
    from lmdeploy.pytorch.envs import repetition_window_size

    settings: SamplingInputs = vars(inputs).get("dlpatch_on_host", inputs)
    thresholds, given_sizes = settings.repetition_ngram_threshold.tolist(), settings.repetition_ngram_size
    sizes = (
        [inputs.max_repetition_ngram_size] * len(thresholds) if given_sizes is None else given_sizes.tolist()
    )
    answers = inputs.generated_ids
    repeats: Tensor = answers.new_zeros(len(answers)).bool()
    for row, (size, threshold) in enumerate(zip(sizes, thresholds, strict=True)):
        if 0 < size <= answers.shape[1]:
            recent = answers[row, -min(answers.shape[1], max(repetition_window_size, size * threshold)) :]
            if len(recent) >= size:
                count = (recent.unfold(0, size, 1) == recent[-size:]).all(1).sum()
                repeats[row] = (count >= min(threshold, len(recent) + 1)) & (recent[-size] != _PADDING)
    return repeats
