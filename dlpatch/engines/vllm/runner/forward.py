"""Runs one forward pass: through a graph, eagerly or in overlapping halves, and in step with other ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, set_forward_context

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm.rope_lengths import LENGTHS
from dlpatch.engines.vllm.runner import data_parallel, rows
from dlpatch.engines.vllm.runner.adapted_rows import FIRST_ROW
from dlpatch.engines.vllm.runner.batch import SPARE_BLOCK, split_in_two
from dlpatch.engines.vllm.runner.graphs import decode_graphs
from dlpatch.engines.vllm.runner.overlap import Overlap
from dlpatch.env import logger
from dlpatch.kernels.batch import Batch, Spare

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata

__all__ = ["EAGER", "Forward"]

#: A key of `Batch.memo`, for a step that a graph would get wrong.
EAGER = "eager"


class Forward:
    """Takes the place of a model's `forward`. Inside it, vLLM's attention metadata is one `Batch`.

    `describe` makes that batch. Its memo may hold `LENGTHS` and `EAGER`.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        describe: Callable[[Mapping[str, CommonAttentionMetadata]], Batch],
        config: VllmConfig,
        context: Context,
        block_size: int,
        overlaps: bool = False,
    ) -> None:
        self._forward, self._describe, self._config = forward, describe, config
        self._dp_size = config.parallel_config.data_parallel_size
        self._spare = Spare(SPARE_BLOCK, block_size)
        self._overlap = Overlap(context) if overlaps else None
        self.graphs = decode_graphs(self._run_in_graph, config, context, block_size)
        # A graph takes and gives plain tensors. These say what they stand for.
        self._inputs: Mapping[str, Any] = {}
        self._output = rows.Joined()

    def __call__(self, **inputs: Any) -> Any:
        batch = self._describe(get_forward_context().attn_metadata)
        if LENGTHS in batch.memo:
            inputs[LENGTHS] = batch.memo[LENGTHS]
        # Data-parallel drafters run as many rows as the busiest rank.
        if padding := inputs["positions"].shape[-1] - len(batch.slots):
            batch = batch.padded(len(batch) + padding, self._spare)
        self._inputs = inputs
        self.graphs.rehearse(batch, lambda: rows.tensors(inputs))
        if self._dp_size > 1:
            return self._run_data_parallel(batch, inputs)
        if self._overlap and self._is_worth_splitting(batch):
            return self._run_in_halves(self._overlap, batch, inputs)
        is_replayed = EAGER not in batch.memo and self.graphs.size_for(batch)
        return self._replay(batch, inputs) if is_replayed else self._run(batch, inputs)

    def _is_worth_splitting(self, batch: Batch) -> bool:
        parallel = self._config.parallel_config
        threshold = (
            parallel.dbo_decode_token_threshold if batch.is_decode else parallel.dbo_prefill_token_threshold
        )
        # A prefix model's prompt cannot be cut, and its lengths are in the memo.
        return len(batch.slots) >= max(threshold, 2) and not batch.memo.keys() - {LENGTHS}

    def _run_in_halves(self, overlap: Overlap, batch: Batch, inputs: dict[str, Any]) -> Any:
        first, second = split_in_two(batch)
        cut = second.memo[FIRST_ROW] = len(first.slots)
        logger.debug("overlapping halves of %d and %d tokens", cut, len(second.slots))

        def run(half: Batch, share: slice) -> Tensor:
            return self._output.join(self._run(half, rows.mapped(inputs, lambda x: x[share])))

        return self._output.split(
            overlap(partial(run, first, slice(cut)), partial(run, second, slice(cut, None)))
        )

    def _run_data_parallel(self, batch: Batch, inputs: dict[str, Any]) -> Any:
        num_tokens, is_eager = len(batch.slots), not batch.is_decode or EAGER in batch.memo
        counts, any_prefill = data_parallel.exchange_token_counts(num_tokens, is_eager)
        padded = None if any_prefill else batch.padded(max(counts), self._spare)
        if padded is not None and (size := self.graphs.size_for(padded)):
            logger.debug("ranks have %s tokens, padded to %d for a graph", counts, size)
            extra = max(counts) - num_tokens
            inputs = rows.mapped(inputs, lambda x: torch.cat((x, x.new_zeros(extra, *x.shape[1:]))))
            return self._replay(padded, inputs, num_tokens)
        logger.debug("ranks have %s tokens, %s", counts, "some prefilling" if any_prefill else "all decoding")
        return self._run(batch, inputs, counts)

    def _replay(self, batch: Batch, inputs: dict[str, Any], num_tokens: int | None = None) -> Any:
        self._inputs = inputs
        output = self.graphs(batch, *rows.tensors(inputs))
        return self._output.split(output if num_tokens is None else output[:num_tokens])

    def _run_in_graph(self, batch: Batch, *tensors: Tensor) -> Tensor:
        buffers = iter(tensors)
        return self._output.join(self._run(batch, rows.mapped(self._inputs, lambda _: next(buffers))))

    def _run(self, batch: Batch, inputs: dict[str, Any], counts: list[int] | None = None) -> Any:
        num_tokens = len(batch.slots)
        # Without counts this is a graph's step, which has the same size on every rank.
        across_dp = torch.tensor(counts or [num_tokens] * self._dp_size) if self._dp_size > 1 else None
        if LENGTHS in inputs:
            batch.memo[LENGTHS] = inputs.pop(LENGTHS)
        with (
            set_forward_context(batch, self._config, num_tokens=num_tokens, num_tokens_across_dp=across_dp),
            # Some models compile parts of themselves, which would hide those from a graph.
            torch.compiler.set_stance("force_eager"),
        ):
            return self._forward(**inputs)
