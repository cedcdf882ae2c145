"""One forward pass: through a graph, eagerly or in overlapping halves, and in step with other ranks."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dp_group
from vllm.forward_context import set_forward_context

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.runner.batch import SPARE_BLOCK, Step, build_step, idle_step, pad_decode
from dlpatch.engines.vllm.runner.features import overlap
from dlpatch.engines.vllm.runner.features.images import Images
from dlpatch.engines.vllm.runner.sequences import Part
from dlpatch.env import logger
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Forward:
    def __init__(self, config: VllmConfig, model: torch.nn.Module, images: Images) -> None:
        self._config, self._model, self._images = config, model, images
        self._device = active.context().device.torch_device
        self._block_size = config.cache_config.block_size
        self._has_images = config.model_config.is_multimodal_model
        self._has_position_axes = config.model_config.uses_mrope
        self._replicas = config.parallel_config.data_parallel_size
        self._overlap = overlap.Overlap() if config.parallel_config.enable_dbo else None
        most_rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        self._graphs = active.context().decode_graphs(
            self._run_model,
            max_batch=0 if config.model_config.enforce_eager else most_rows,
            max_blocks=-(-config.model_config.max_model_len // self._block_size),
            block_size=self._block_size,
            spare_block=SPARE_BLOCK,
        )

    def __call__(self, parts: list[Part]) -> Tensor:
        """The hidden state of each token, valid until the next call."""
        if self._overlap and self._worth_splitting(parts):
            first, second = (self._step(half) for half in overlap.halves(parts))
            logger.debug("overlapping halves of %d and %d tokens", len(first.tokens), len(second.tokens))
            return self._overlap(partial(self._run_eagerly, first), partial(self._run_eagerly, second))
        return self._run(self._step(parts))

    def idle(self) -> Tensor:
        """A step for no request, in which this rank still serves the other ranks' tokens."""
        step = idle_step(self._device)
        if self._has_position_axes:
            step.positions = step.positions.new_zeros(1, 3)
        return self._run(step)

    def _worth_splitting(self, parts: list[Part]) -> bool:
        parallel = self._config.parallel_config
        decoding = all(len(part.tokens) == part.samples for part in parts)
        least = parallel.dbo_decode_token_threshold if decoding else parallel.dbo_prefill_token_threshold
        return bool(parts[-1].rows.stop >= max(least, 2))

    def _step(self, parts: list[Part]) -> Step:
        step = build_step(parts, self._block_size, self._device)
        if self._has_images:
            step.embedded = self._images.embed(parts, step.tokens)
        if self._has_position_axes:
            step.positions = self._images.positions(parts)
        return step

    def _run(self, step: Step) -> Tensor:
        if self._replicas > 1:
            return self._run_with_replicas(step)
        if step.embedded is not None:
            return self._run_eagerly(step)
        return self._graphs(step.batch, step.tokens, step.positions)

    def _run_with_replicas(self, step: Step) -> Tensor:
        tokens = len(step.tokens)
        counts, any_prefill = _agree(tokens, prefilling=not step.batch.is_decode or step.embedded is not None)
        padded = None if any_prefill else pad_decode(step, max(counts))
        if padded is not None and (size := self._graphs.size_for(padded.batch)):
            logger.debug("ranks have %s tokens, padded to %d for a graph", counts, size)
            return self._graphs(padded.batch, padded.tokens, padded.positions)[:tokens]
        logger.debug("ranks have %s tokens, %s", counts, "some prefilling" if any_prefill else "all decoding")
        return self._run_eagerly(step, counts)

    def _run_eagerly(self, step: Step, counts: list[int] | None = None) -> Tensor:
        return self._run_model(step.batch, step.tokens, step.positions, step.embedded, counts)

    def _run_model(
        self,
        batch: Batch,
        tokens: Tensor,
        positions: Tensor,
        embedded: Tensor | None = None,
        counts: list[int] | None = None,
    ) -> Tensor:
        rows = len(tokens)
        # Without counts this is a graph's step, of one size on every rank.
        across = torch.tensor(counts or [rows] * self._replicas) if self._replicas > 1 else None
        if self._has_position_axes:
            positions = positions.T
        with set_forward_context(batch, self._config, num_tokens=rows, num_tokens_across_dp=across):
            hidden: Tensor = self._model(
                input_ids=tokens if embedded is None else None, positions=positions, inputs_embeds=embedded
            )
        return hidden


def _agree(tokens: int, prefilling: bool) -> tuple[list[int], bool]:
    """Each data-parallel rank's token count, and whether any is prefilling: one collective, on the host."""
    group = get_dp_group()
    table = torch.zeros(2, group.world_size, dtype=torch.int32)
    table[:, group.rank_in_group] = torch.tensor([tokens, prefilling])
    torch.distributed.all_reduce(table, group=group.cpu_group)
    counts, prefills = table.tolist()
    return counts, any(prefills)
