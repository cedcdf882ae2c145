"""Runs the model for each SchedulerOutput, in plain torch. One runner serves every release."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import ModelRunnerOutput

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.layers import attention
from dlpatch.engines.vllm.layers.binding import bind_kernels
from dlpatch.engines.vllm.runner.features.drafter import Drafter
from dlpatch.engines.vllm.runner.features.images import Images
from dlpatch.engines.vllm.runner.forward import Forward
from dlpatch.engines.vllm.runner.sequences import Part, Sequences
from dlpatch.engines.vllm.sampling import logprobs, sampler

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.outputs import DraftTokenIds

_OUTPUT_HAS_INDEX = any(field.name == "req_id_to_index" for field in fields(ModelRunnerOutput))


class Runner:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._device = active.context().device.torch_device
        self._sequences = Sequences(
            f"{config.model_config.seed}/{config.parallel_config.data_parallel_index}"
        )
        self.model: Any = get_model(vllm_config=config)
        bind_kernels(self.model, config.model_config.dtype)
        self._drafter = Drafter(config, self.model) if config.speculative_config else None
        self.drafts: DraftTokenIds | None = None
        self.images = Images(self.model, self._device)
        self.attention_layers = attention.layers_with_cache(config)
        self._awaiting_sample: tuple[list[Part], Tensor] | None = None

    def allocate_cache(self, blocks: int) -> None:
        attention.allocate_caches(self._config, blocks, self._device)
        self._forward = Forward(self._config, self.model, self.images)

    @torch.inference_mode()
    def run_idle_step(self) -> None:
        self._forward.idle()

    @torch.inference_mode()
    def execute(self, scheduled: SchedulerOutput) -> ModelRunnerOutput | None:
        """Returns None if the model ran: vLLM then calls `sample`, with the step's grammars."""
        parts = self._sequences.schedule(scheduled)
        for source, destination in getattr(scheduled, "kv_cache_block_copies", None) or ():
            attention.copy_block(self.attention_layers.values(), source, destination)
        if scheduled.scheduled_encoder_inputs or scheduled.free_encoder_mm_hashes:
            self.images.encode(scheduled, parts)
        if not parts:
            return _output([])
        self._awaiting_sample = parts, self._forward(parts)
        return None

    @torch.inference_mode()
    def sample(self, grammars: GrammarOutput | None) -> ModelRunnerOutput:
        if self._awaiting_sample is None:
            # `execute` failed. Given None, vLLM raises that error instead of one from here.
            return None
        (parts, hidden), self._awaiting_sample = self._awaiting_sample, None
        output = self._answer(parts, hidden, grammars)
        if self._drafter:
            self.drafts = self._drafter.propose(parts, hidden)
        return output

    def _answer(self, parts: list[Part], hidden: Tensor, grammars: GrammarOutput | None) -> ModelRunnerOutput:
        mode = self._config.model_config.logprobs_mode
        of_prompts = logprobs.of_prompts(parts, hidden, self.model.compute_logits, mode)
        rows = [row for part in parts if part.samples for row in part.rows[-part.samples :]]
        if not rows:
            return _output(parts, sampled_token_ids=[[] for _ in parts])
        if len(rows) < len(hidden):
            hidden = hidden[torch.tensor(rows, device=self._device)]
        answers, of_answers = sampler.sample(parts, self.model.compute_logits(hidden), grammars, mode)
        for part, answer in zip(parts, answers, strict=True):
            part.sequence.tokens += answer
        return _output(parts, sampled_token_ids=answers, logprobs=of_answers, prompt_logprobs_dict=of_prompts)


def _output(parts: list[Part], **results: Any) -> ModelRunnerOutput:
    ids = [part.sequence.id for part in parts]
    if _OUTPUT_HAS_INDEX:
        results["req_id_to_index"] = {request: index for index, request in enumerate(ids)}
    return ModelRunnerOutput(req_ids=ids, **results)
