"""Makes a step with drafts give the tokens that steps without them would, with the same options and seed."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.patches.decoding import SINCE, SPECULATION
from dlpatch.engines.lmdeploy.runner.lengths import counted
from dlpatch.engines.shared import active
from dlpatch.engines.shared.requests.failures import MISCOUNTED, mark

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import SamplingInputs
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent, BatchedOutputs
    from lmdeploy.pytorch.model_inputs import ModelInputs, ModelInputsDelta
    from lmdeploy.pytorch.spec_decode.reject_sampler import RejectionSampler
    from lmdeploy.pytorch.strategies.ar_spec import ARSpecStrategyFactory
    from lmdeploy.pytorch.strategies.ar_spec.model_agent import ARSpecExtraInputs
    from lmdeploy.pytorch.strategies.ar_spec.sequence import SchedulerSequenceARSpec
    from torch import Tensor

_AGENT = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent"
_SPEC = "lmdeploy.pytorch.spec_decode"
_STRATEGY = "lmdeploy.pytorch.strategies.ar_spec"
# A key of a step's `SamplingInputs`.
_DRAFTS = "dlpatch_drafts"
_ON_THE_DEVICE = "Kernels take lengths from the host, and each of the drafter's passes would wait for them."
_ON_THE_HOST = "A step's context has its lengths on the host."
_ONE_TOKEN = (
    "Penalties, seeds and min_new_tokens count one token a step, and do not see the drafts before a token."
)
_EVERY_TOKEN = "Each place of a step has its own history."
_LAST_ROW = "dlpatch finds a failed request in the last row of its logits, and lmdeploy drops a negative id."
_FAILS_ALONE = "lmdeploy can end one request with an error."


@pack.wrap(
    f"{_AGENT}._async_step",
    versions=SINCE,
    feature=SPECULATION,
    order=1,
    reason=_ON_THE_DEVICE,
    remove_when=_ON_THE_HOST,
)
async def count_drafts(original: Callable[..., Any], self: BaseModelAgent, *args: Any, **step: Any) -> Any:
    if self.spec_agent.is_enabled() and (sent := counted.get()):
        from dlpatch.engines.lmdeploy.decoding.lengths import AcceptedDrafts

        accepted = vars(self).setdefault("_dlpatch_accepted", AcceptedDrafts(self.spec_agent.num_spec_tokens))
        sequences = [context["seq_id"] for context in step["sampling_inputs"].session_ctx]
        inputs: ModelInputs | None = step["inputs"]
        counted.set(
            accepted.prefill(sequences, sent, inputs.is_chunk) if inputs else accepted.decode(sequences, sent)
        )
    return await original(self, *args, **step)


@pack.wrap(
    f"{_SPEC}.base:BaseSpecModelAgent.async_model_forward",
    versions=SINCE,
    feature=SPECULATION,
    reason=_ON_THE_DEVICE,
    remove_when=_ON_THE_HOST,
)
@pack.wrap(
    f"{_SPEC}.spec_agent:SpecModelAgent.async_model_forward",
    versions=SINCE,
    feature=SPECULATION,
    reason=f"{_ON_THE_DEVICE} Each would also wait for a grammar, and DFlash ends the engine's loop on one.",
    remove_when=_ON_THE_HOST,
)
async def draft_without_waiting(
    original: Callable[..., Any],
    self: Any,
    model_inputs: ModelInputs,
    extra_inputs: ARSpecExtraInputs,
    sampling_inputs: SamplingInputs,
) -> Any:
    if self.is_enabled():
        from dlpatch.engines.lmdeploy.decoding.lengths import DraftedLengths

        if isinstance(lengths := counted.get(), DraftedLengths):
            lengths.download(active.context(), extra_inputs.num_rejected_tokens)
    # The drafter needs the sampling inputs only for their grammars, which the verification applies anyway.
    return await original(self, model_inputs, extra_inputs, None)


@pack.replace(
    f"{_SPEC}.reject_sampler:RejectionSampler.forward",
    versions=SINCE,
    feature=SPECULATION,
    reason="In place of a draft, lmdeploy draws without top_k, top_p, min_p and the seed.",
    remove_when="lmdeploy samples every place of a step alike.",
)
def accept_what_is_sampled(
    self: RejectionSampler,
    target_logits: Tensor,
    draft_token_ids: Tensor,
    expanded_sampling_inputs: SamplingInputs,
    draft_probs: Tensor | None = None,
) -> Any:
    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor

    # A draft is its drafter's likeliest token, so no rule that keeps the distribution accepts it more often.
    tokens = FusedLogitsProcessor(expanded_sampling_inputs).sampling(target_logits.flatten(0, 1))
    return self._impl.forward_greedy(tokens.view(len(draft_token_ids), -1), draft_token_ids)


@pack.wrap(
    f"{_STRATEGY}:ARSpecStrategyFactory.build_sampling_strategy",
    versions=SINCE,
    feature=SPECULATION,
    reason="Beside a longer request, a row of token ids is padded with BOS, which then counts as generated.",
    remove_when="lmdeploy masks the padding.",
)
def mark_padding_with_drafts(original: Callable[[Any], Any], self: ARSpecStrategyFactory) -> Any:
    from dlpatch.engines.lmdeploy.decoding.history import PADDING

    strategy = original(self)
    strategy.pad_token_id = PADDING
    return strategy


@pack.wrap(
    f"{_AGENT}._get_inputs_from_delta",
    versions=SINCE,
    feature=SPECULATION,
    order=-1,
    reason=_ONE_TOKEN,
    remove_when=_EVERY_TOKEN,
)
def add_accepted_tokens(
    original: Callable[..., Any],
    self: BaseModelAgent,
    delta: ModelInputsDelta,
    sampling_inputs: SamplingInputs,
) -> Any:
    if not self.spec_agent.is_enabled():
        return original(self, delta, sampling_inputs)
    from dlpatch.engines.lmdeploy.decoding.history import add_tokens

    # The scheduler's history is right, but may lack the last step. The worker's own is not used.
    sampling = copy.copy(sampling_inputs)
    sampling_inputs.generated_ids = None
    inputs, extra_inputs, stopping_criteria, _ = original(self, delta, sampling_inputs)
    newest = extra_inputs.output_token_ids
    if newest is None:
        # A prefill has come between two steps, and gave one token.
        newest = inputs.input_ids.view(len(inputs.seq_length), -1)[:, :1]
    lengths = inputs.history_lengths + 1
    add_tokens(sampling, newest, lengths - sampling.random_offsets)
    sampling.random_offsets, vars(sampling)[_DRAFTS] = lengths, extra_inputs.output_draft_token_ids
    return inputs, extra_inputs, stopping_criteria, sampling


@pack.wrap(
    f"{_SPEC}.spec_agent:_expand_sampling_inputs",
    versions=SINCE,
    feature=SPECULATION,
    reason=_ONE_TOKEN,
    remove_when=_EVERY_TOKEN,
)
def add_drafts(original: Callable[..., Any], sampling_inputs: SamplingInputs, num_tokens: int) -> Any:
    import torch

    from dlpatch.engines.lmdeploy.decoding.history import add_tokens

    expanded = original(sampling_inputs, num_tokens)
    if (drafts := vars(sampling_inputs).get(_DRAFTS)) is not None:
        places = torch.arange(num_tokens, device=drafts.device).repeat(len(drafts))
        add_tokens(expanded, drafts[:, None].expand(-1, num_tokens, -1).flatten(0, 1), places)
    return expanded


@pack.wrap(
    f"{_AGENT}.async_sampling_logits",
    versions=SINCE,
    feature=SPECULATION,
    order=-2,
    reason="The drafts are verified on other logits than those that dlpatch widens to float32 and checks.",
    remove_when="lmdeploy samples in float32, and can end one request with an error.",
)
async def sample_every_place(
    original: Callable[..., Any],
    self: BaseModelAgent,
    logits: Tensor,
    inputs: ModelInputs,
    extra_inputs: ARSpecExtraInputs,
    sampling_inputs: SamplingInputs,
) -> Any:
    if not self.spec_agent.is_enabled():
        return await original(self, logits, inputs, extra_inputs, sampling_inputs)
    logits = extra_inputs.target_logits = extra_inputs.target_logits.float().contiguous()
    sampled = await original(self, logits, inputs, extra_inputs, sampling_inputs)
    # `stop_failed_rows` expects a token for each request.
    vars(self)["_dlpatch_failed_places"] = vars(self).pop("_dlpatch_failed_rows", None)
    return sampled


@pack.wrap(
    f"{_AGENT}._push_output", versions=SINCE, feature=SPECULATION, reason=_LAST_ROW, remove_when=_FAILS_ALONE
)
def stop_at_failed_places(
    original: Callable[[Any, Any], None], self: BaseModelAgent, output: BatchedOutputs
) -> None:
    import torch

    if failed := vars(self).pop("_dlpatch_failed_places", None):
        tokens = output.next_token_ids
        marked = mark(tokens, *(rows.view_as(tokens) for rows in failed))
        if (lengths := counted.get()) and lengths.miscounted is not None:
            marked = marked.where(~lengths.miscounted[:, None], MISCOUNTED)
        # A place after a rejected draft, or after the answer's end, does not count.
        places, width = torch.arange(tokens.shape[1], device=tokens.device), tokens.shape[1]
        ends = output.stop_pos.where(output.stopped, width)
        output.next_token_ids = marked.where((tokens >= 0) & (places <= ends[:, None]), tokens)
        firsts = torch.where(output.next_token_ids < -1, places, width).amin(1)
        output.stop_pos = firsts.where(firsts < width, output.stop_pos)
        output.stopped = output.stopped | (firsts < width)
    original(self, output)


@pack.wrap(
    f"{_STRATEGY}.sequence:SchedulerSequenceARSpec._update_token_ids_decode",
    versions=SINCE,
    feature=SPECULATION,
    reason=_LAST_ROW,
    remove_when=_FAILS_ALONE,
)
def keep_failure_among_drafts(
    original: Callable[..., None],
    self: SchedulerSequenceARSpec,
    token_ids: Any,
    draft_token_ids: Any,
    stop_pos: int = -1,
    routed_experts: Any = None,
) -> None:
    valid_ids = token_ids.copy()
    valid_ids[token_ids < -1] = 0
    original(self, valid_ids, draft_token_ids, stop_pos, routed_experts)
    if stop_pos >= 0:
        self.history_cache[-1] = token_ids[stop_pos]
