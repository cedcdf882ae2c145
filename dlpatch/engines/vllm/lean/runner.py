"""The model runner, which runs the model for each SchedulerOutput in plain torch, in every release."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import ModelRunnerOutput

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.binder import bind_model
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.binding import BINDINGS
from dlpatch.engines.vllm.lean import logprobs, sampler
from dlpatch.engines.vllm.lean.drafter import Drafter
from dlpatch.engines.vllm.lean.forward import Forward
from dlpatch.engines.vllm.lean.images import Images
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest, Sequences
from dlpatch.engines.vllm.runner import caches

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.outputs import DraftTokenIds

__all__ = ["Runner"]


class Runner:
    """One rank's model, with its caches and the sequences that it serves."""

    def __init__(self, config: VllmConfig, context: Context) -> None:
        self._config, self._context = config, context
        self._device = context.device.torch_device
        self._sequences = Sequences(
            f"{config.model_config.seed}/{config.parallel_config.data_parallel_index}"
        )
        self.model: Any = get_model(vllm_config=config)
        caches.give_cache_scales(self.model, config)
        bind_model(self.model, BINDINGS, context, config.model_config.dtype)
        self._drafter = Drafter(config, self.model, context) if config.speculative_config else None
        self.drafts: DraftTokenIds | None = None
        self.images = Images(self.model, self._device)
        self.attention_layers = caches.layers_with_cache(config)
        self._awaiting_sample: tuple[list[ScheduledRequest], Tensor] | None = None

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = list(caches.allocate_caches(self._config, num_blocks, self._context).values())
        self._forward = Forward(self._config, self.model, self.images, self._context)

    @torch.inference_mode()
    def run_idle_step(self) -> None:
        self._forward.idle()

    @torch.inference_mode()
    def execute(self, scheduled: SchedulerOutput) -> ModelRunnerOutput | None:
        """Runs the model and returns None, after which vLLM calls `sample`. An empty step has an output."""
        requests = self._sequences.update(scheduled)
        for source, destination in compat.BLOCK_COPIES.read(scheduled) or ():
            for cache in self._caches:
                cache[destination] = cache[source]
        if scheduled.scheduled_encoder_inputs or scheduled.free_encoder_mm_hashes:
            self.images.encode(scheduled, requests)
        if not requests:
            return _output([])
        self._awaiting_sample = requests, self._forward(requests)
        return None

    @torch.inference_mode()
    def sample(self, grammars: GrammarOutput | None) -> ModelRunnerOutput:
        """Samples the tokens of the step that `execute` ran, and proposes the next drafts."""
        if self._awaiting_sample is None:
            # `execute` failed. If vLLM gets None, it raises that error instead of one from here.
            return None
        (requests, hidden_states), self._awaiting_sample = self._awaiting_sample, None
        output = self._sample(requests, hidden_states, grammars)
        if self._drafter:
            self.drafts = self._drafter.propose(requests, hidden_states)
        return output

    def _sample(
        self, requests: list[ScheduledRequest], hidden_states: Tensor, grammars: GrammarOutput | None
    ) -> ModelRunnerOutput:
        mode = self._config.model_config.logprobs_mode
        prompt_logprobs = logprobs.of_prompts(requests, hidden_states, self.model.compute_logits, mode)
        sampling = [request for request in requests if request.num_samples]
        rows = [row for request in sampling for row in request.rows[-request.num_samples :]]
        if not rows:
            return _output(requests, sampled_token_ids=[[] for _ in requests])
        if len(rows) < len(hidden_states):
            hidden_states = hidden_states[torch.tensor(rows, device=self._device)]
        logits = self.model.compute_logits(hidden_states)
        sampled, sampled_logprobs = sampler.sample(requests, logits, grammars, mode)
        for request, tokens in zip(requests, sampled, strict=True):
            # The scheduler ends a request that has failed, but the drafter still reads its tokens.
            request.sequence.tokens += [max(token, 0) for token in tokens]
        return _output(
            requests,
            sampled_token_ids=sampled,
            logprobs=sampled_logprobs,
            prompt_logprobs_dict=prompt_logprobs,
        )


def _output(requests: list[ScheduledRequest], **results: Any) -> ModelRunnerOutput:
    ids = [request.sequence.id for request in requests]
    if compat.OUTPUT_INDEX.exists:
        results[compat.OUTPUT_INDEX.name] = {request_id: index for index, request_id in enumerate(ids)}
    return ModelRunnerOutput(req_ids=ids, **results)
