"""Runs one forward pass: through a graph or eagerly, and in step with other ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import PROMPT_LENGTHS
from dlpatch.engines.shared.models import is_prefix_model
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean.batch import Step, build_step, idle_step, pad_decode
from dlpatch.engines.vllm.lean.images import Images
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest
from dlpatch.engines.vllm.rope_lengths import LENGTHS, LengthRule, length_rule
from dlpatch.engines.vllm.runner import data_parallel
from dlpatch.engines.vllm.runner.graphs import decode_graphs
from dlpatch.env import logger
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Forward"]


class Forward:
    """The model's forward pass over the requests of a step."""

    def __init__(self, config: VllmConfig, model: torch.nn.Module, images: Images, context: Context) -> None:
        self._config, self._model, self._images = config, model, images
        self._device = context.device.torch_device
        self._block_size = config.cache_config.block_size
        self._has_images = config.model_config.is_multimodal_model
        self._position_axes = compat.position_axes(config.model_config)
        self._is_prefix_model = is_prefix_model(config.model_config.hf_text_config)
        self._length_rule = length_rule(config.model_config.hf_text_config)
        self._dp_size = config.parallel_config.data_parallel_size
        self._graphs = decode_graphs(self._run_model, config, context, config.cache_config.block_size)

    def __call__(self, requests: list[ScheduledRequest]) -> Tensor:
        """Returns the hidden state of each token. It is valid until the next call."""
        return self._run(self._build_step(requests))

    def idle(self) -> Tensor:
        """Runs a step without requests, in which this rank's experts still serve the other ranks' tokens."""
        step = idle_step(self._device)
        if self._position_axes:
            step.positions = step.positions.new_zeros(1, self._position_axes)
        if self._length_rule:
            step.positions = _with_column(step.positions, [1])
        self._graphs.rehearse(step.batch, lambda: (step.tokens, step.positions))
        return self._run(step)

    def _build_step(self, requests: list[ScheduledRequest]) -> Step:
        step = build_step(requests, self._block_size, self._device)
        if self._has_images:
            step.embeddings = self._images.embed(requests, step.tokens)
        if self._position_axes:
            step.positions = self._images.positions(requests)
        if self._is_prefix_model and not step.batch.is_decode:
            prompts = (0 if it.num_cached_tokens else it.sequence.prompt_length for it in requests)
            step.batch.memo[PROMPT_LENGTHS] = list(prompts)
        if self._length_rule:
            # As a column of the positions, the lengths are padded and reach a graph with them.
            step.positions = _with_column(step.positions, _rope_lengths(requests, self._length_rule))
        return step

    def _run(self, step: Step) -> Tensor:
        if self._dp_size > 1:
            return self._run_data_parallel(step)
        if step.embeddings is not None:
            return self._run_eagerly(step)
        return self._graphs(step.batch, step.tokens, step.positions)

    def _run_data_parallel(self, step: Step) -> Tensor:
        num_tokens = len(step.tokens)
        is_prefill = not step.batch.is_decode or step.embeddings is not None
        counts, any_prefill = data_parallel.exchange_token_counts(num_tokens, is_prefill)
        padded = None if any_prefill else pad_decode(step, max(counts), self._block_size)
        if padded is not None and (size := self._graphs.size_for(padded.batch)):
            logger.debug("ranks have %s tokens, padded to %d for a graph", counts, size)
            return self._graphs(padded.batch, padded.tokens, padded.positions)[:num_tokens]
        logger.debug("ranks have %s tokens, %s", counts, "some prefilling" if any_prefill else "all decoding")
        return self._run_eagerly(step, counts)

    def _run_eagerly(self, step: Step, counts: list[int] | None = None) -> Tensor:
        return self._run_model(step.batch, step.tokens, step.positions, step.embeddings, counts)

    def _run_model(
        self,
        batch: Batch,
        tokens: Tensor,
        positions: Tensor,
        embeddings: Tensor | None = None,
        counts: list[int] | None = None,
    ) -> Tensor:
        num_tokens = len(tokens)
        # Without counts this is a graph's step, which has the same size on every rank.
        across_dp = torch.tensor(counts or [num_tokens] * self._dp_size) if self._dp_size > 1 else None
        if self._length_rule:
            positions, batch.memo[LENGTHS] = positions[:, :-1].squeeze(1).contiguous(), positions[:, -1]
        if self._position_axes:
            positions = positions.T
        input_ids = tokens if embeddings is None else None
        with (
            set_forward_context(batch, self._config, num_tokens=num_tokens, num_tokens_across_dp=across_dp),
            # Some models compile parts of themselves, which would hide those from a graph.
            torch.compiler.set_stance("force_eager"),
        ):
            hidden_states: Tensor = self._model(
                input_ids=input_ids, positions=positions, intermediate_tensors=None, inputs_embeds=embeddings
            )
        return hidden_states


def _rope_lengths(requests: list[ScheduledRequest], rule: LengthRule) -> list[int]:
    lengths: list[int] = []
    for request in requests:
        sequence, positions = request.sequence, range(request.num_cached_tokens, request.kv_len)
        lengths += rule.lengths(positions, sequence.prompt_length, len(sequence.tokens))
    return lengths


def _with_column(positions: Tensor, values: list[int]) -> Tensor:
    return torch.column_stack((positions, torch.tensor(values).to(positions.device)))
