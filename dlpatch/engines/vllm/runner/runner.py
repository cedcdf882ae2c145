"""vLLM's own model runner, with its models on the vendor's kernels and graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import PROMPT_LENGTHS
from dlpatch.engines.shared.layers.binder import bind_model
from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.binding import BINDINGS
from dlpatch.engines.vllm.rope_lengths import LENGTHS, LengthRule, length_rule
from dlpatch.engines.vllm.runner import caches
from dlpatch.engines.vllm.runner.adapted_rows import AdaptedHead
from dlpatch.engines.vllm.runner.batch import build_batch
from dlpatch.engines.vllm.runner.drafts import DraftPasses
from dlpatch.engines.vllm.runner.failures import FailedRows
from dlpatch.engines.vllm.runner.forward import EAGER, Forward
from dlpatch.engines.vllm.runner.lengths import ExactLengths
from dlpatch.engines.vllm.stand_ins.step import known
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu.input_batch import InputBatch

    from dlpatch.engines.vllm.layers.adapted_experts import AdaptedExperts

__all__ = ["Runner"]


class Runner(GPUModelRunner):
    """Every method here calls vLLM's, and adds only what the device needs."""

    model: torch.nn.Module

    def __init__(self, vllm_config: VllmConfig, context: Context) -> None:
        super().__init__(vllm_config, context.device.torch_device)
        self._context = context
        self._lengths = ExactLengths(self.req_states)
        self._length_rule = length_rule(self.model_config.hf_text_config)
        self._is_prefix_model = is_prefix_model(self.model_config.hf_text_config)
        self._forwards: list[Forward] = []
        #: None in a step without requests.
        self._step: InputBatch | None = None
        self._drafts = DraftPasses(None, self._lengths)
        self._adapted_experts: list[AdaptedExperts] = []

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if not self.lora_config:
            self._bind(self.model)
        if (drafter := self.get_draft_model()) is not None:
            self._bind(drafter, is_drafter=True)
        if self.sampler is not None:
            self._failed_rows = FailedRows(self.model_state, self.sampler)

    def load_lora_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Adapters wrap the layers, which must be on their kernels by then.
        self._bind(model)
        model = super().load_lora_model(model, *args, **kwargs)
        self._adapted_head = AdaptedHead(model)
        if self.model_config.is_moe:
            from dlpatch.engines.vllm.layers.adapted_experts import adapt_experts

            self._adapted_experts = adapt_experts(model)
        return model

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any) -> None:
        caches.check_groups(kv_cache_config, self.cache_config.block_size)
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        if self.kv_cache_config.needs_kv_cache_zeroing:
            SUPPORT.refuse("models whose cache must be cleared before use", "Choose another model.")
        self.model.forward = self._driven(self.model, self._describe, self.parallel_config.enable_dbo)
        if (drafter := self.get_draft_model()) is None:
            return
        if self.speculative_config.use_multi_module_mtp():
            # A graph records one module, so each has its own.
            modules = [
                self._driven(drafter, self._describe_modules) for _ in range(self.num_speculative_steps)
            ]
            drafter.forward = lambda **inputs: modules[inputs["spec_step_idx"]](**inputs)
        else:
            drafter.forward = self._driven(drafter, self._describe_drafts)

    def clear_graphs(self) -> None:
        """Call it when a weight or a cache moves to other memory."""
        for forward in self._forwards:
            forward.graphs.clear()

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().update_requests(scheduler_output)
        if self.speculative_config:
            self._lengths.correct(scheduler_output.scheduled_cached_reqs.req_ids)

    def gather_batch_req_state(self, scheduler_output: SchedulerOutput, dummy_run: bool) -> Any:
        self._step, self._drafts, known.is_decode = None, DraftPasses(None, self._lengths), False
        known.num_tokens, known.max_top_k = scheduler_output.total_num_scheduled_tokens, None
        known.num_drafts = max(map(len, scheduler_output.scheduled_spec_decode_tokens.values()), default=0)
        requests, uniform_count = super().gather_batch_req_state(scheduler_output, dummy_run)
        known.is_decode = requests is not None and not requests.has_prefill and uniform_count == 1
        return requests, uniform_count

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        self._step = step = super().prepare_inputs(*args, **kwargs)
        self._drafts = DraftPasses(step, self._lengths)
        known.longest = max(step.seq_lens_cpu_upper_bound.tolist()) + 1
        return step

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> Any:
        states, sampler = input_batch.idx_mapping_np, self.sampler
        known.is_greedy = not sampler.sampling_states.temperature.np[states].any()
        if not known.is_greedy:
            top_k = sampler.sampling_states.top_k.np[states]
            known.max_top_k = int(top_k.max(initial=1, where=top_k < sampler.sampling_states.vocab_size))
        is_masked = grammar_output is not None or bool(compat.MASKED_TOKENS.read(self.model_config))
        self._failed_rows.begin(is_masked or sampler.needs_logits_processing[states].any())
        if self.lora_config:
            self._adapted_head.hidden_states = hidden_states
        output, *counts = super().sample(hidden_states, input_batch, grammar_output)
        self._failed_rows.mark(output, input_batch)
        return output, *counts

    def postprocess_sampled(
        self, idx_mapping: Tensor, sampled_tokens: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        # A pipeline's earlier stages do not know whether the last one has marked any.
        tokens = (
            self._failed_rows.without_marks(sampled_tokens) if self.sampler else sampled_tokens.clamp(min=0)
        )
        super().postprocess_sampled(idx_mapping, tokens, *args, **kwargs)
        # What follows is the drafter's.
        known.is_decode = False
        self._lengths.forget()

    def postprocess_num_computed_tokens(self, input_batch: InputBatch) -> None:
        super().postprocess_num_computed_tokens(input_batch)
        self._lengths.forget()

    def _bind(self, model: torch.nn.Module, is_drafter: bool = False) -> None:
        caches.give_cache_scales(model, self.vllm_config, is_drafter)
        bind_model(model, BINDINGS, self._context, self.model_config.dtype)

    def _driven(self, model: torch.nn.Module, describe: Any, overlaps: bool = False) -> Forward:
        self._forwards.append(Forward(model.forward, describe, self.vllm_config, self._context, overlaps))
        return self._forwards[-1]

    def _build_batch(self, metadata: CommonAttentionMetadata, kv_lens: list[int]) -> Batch:
        # A draft model also reads the token that follows the drafts.
        max_verified = self.num_speculative_steps + 2 if self.speculative_config else 1
        return build_batch(metadata, kv_lens, self.cache_config.block_size, max_verified)

    def _describe(self, metadata: CommonAttentionMetadata) -> Batch:
        batch = self._build_batch(metadata, metadata.seq_lens_cpu_upper_bound.tolist())
        if self._is_prefix_model and self._step and not batch.is_decode:
            prompts = self.req_states.prompt_len.np[self._step.idx_mapping_np]
            batch.memo[PROMPT_LENGTHS] = (prompts * (self._step.num_computed_tokens_np == 0)).tolist()
        for experts in self._adapted_experts:
            experts.begin_step(has_requests=self._step is not None)
            if experts.slots:
                batch.memo[EAGER] = True
        if self._length_rule:
            lengths = self._rope_lengths(self._length_rule) or [1] * len(batch.slots)
            batch.memo[LENGTHS] = upload(lengths, self.device)
        return batch

    def _describe_drafts(self, metadata: CommonAttentionMetadata) -> Batch:
        is_dflash = self.speculative_config.method == "dflash"
        return self._build_batch(metadata, self._drafts.kv_lens(metadata, is_dflash))

    def _describe_modules(self, metadata: CommonAttentionMetadata) -> Batch:
        return self._build_batch(metadata, self._drafts.kv_lens_of_modules(metadata))

    def _rope_lengths(self, rule: LengthRule) -> list[int]:
        lengths: list[int] = []
        if (step := self._step) is not None:
            prompts = self.req_states.prompt_len.np[step.idx_mapping_np]
            requests = step.num_computed_tokens_np, step.num_scheduled_tokens, prompts, step.prefill_len_np
            for cached, new, prompt, prefill in zip(*(each.tolist() for each in requests), strict=True):
                lengths += rule.lengths(range(cached, cached + new), prompt, prefill)
        return lengths
