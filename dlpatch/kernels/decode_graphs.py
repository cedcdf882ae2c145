"""Runs decode steps through graphs, the same for every engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from dlpatch.env import logger
from dlpatch.kernels import fallbacks
from dlpatch.kernels.batch import Batch, Spare
from dlpatch.kernels.graph import CannotCapture, Graph, capture_refusals


def bucket_size(sequences: int) -> int:
    """1, 2, 4, 8, then multiples of 8, and of 32 above 64."""
    if sequences <= 8:
        return 1 << (sequences - 1).bit_length()
    step = 8 if sequences <= 64 else 32
    return -(-sequences // step) * step


@dataclass
class _Bucket:
    batch: Batch
    inputs: list[Tensor]
    captured: tuple[Graph, Tensor] | None = None


class DecodeGraphs:
    """`graphs(batch, *inputs)` gives what `forward(batch, *inputs)` gives, by replay where it can.

    A bucket is captured when it is first needed. `forward` must take all that changes between steps from
    its arguments, and be safe to run twice. Its inputs and result have a row for each token; padding rows
    are zeros, and use `spare_block`, which no sequence may own. The result is valid until the next call.
    """

    def __init__(
        self,
        forward: Callable[..., Tensor],
        new_graph: Callable[[], Graph],
        *,
        max_batch: int,
        max_blocks: int,
        block_size: int,
        spare_block: int,
    ) -> None:
        self._forward = forward
        self._new_graph = new_graph
        self._max_batch = max_batch
        self._max_blocks = max_blocks
        self._spare = Spare(spare_block, block_size)
        self._buckets: dict[int, _Bucket] = {}

    def size_for(self, batch: Batch) -> int | None:
        """The padded size of the graph that would run `batch`, or None if it runs eagerly."""
        if not 0 < len(batch) <= self._max_batch or not batch.is_decode:
            return None
        if max(batch.kv_lens) > self._max_blocks * self._spare.block_size:
            return None
        return min(bucket_size(len(batch)), self._max_batch)

    def __call__(self, batch: Batch, *inputs: Tensor) -> Tensor:
        size = self.size_for(batch)
        if size is None:
            return self._forward(batch, *inputs)
        if size not in self._buckets:
            self._buckets[size] = self._allocate(size, batch, inputs)
        bucket = self._buckets[size]
        self._fill(bucket, batch, inputs)
        if bucket.captured is None:
            return self._capture(bucket, batch, inputs)[: len(batch)]
        graph, output = bucket.captured
        graph.replay(bucket.batch)
        return output[: len(batch)]

    def clear(self) -> None:
        """Forgets every graph. Call it when a weight or a cache moves to other memory."""
        self._buckets.clear()

    def _allocate(self, size: int, like: Batch, inputs: Sequence[Tensor]) -> _Bucket:
        batch = like.new_static(size, self._max_blocks, self._spare)
        return _Bucket(batch, [x.new_zeros(size, *x.shape[1:]) for x in inputs])

    def _fill(self, bucket: _Bucket, batch: Batch, inputs: Sequence[Tensor]) -> None:
        bucket.batch.copy_from(batch, self._spare)
        used = len(batch)
        for buffer, value in zip(bucket.inputs, inputs, strict=True):
            buffer[:used] = value
            if used < len(bucket.batch):
                buffer[used:].zero_()

    def _capture(self, bucket: _Bucket, batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
        static = bucket.batch

        def step() -> Tensor:
            return self._forward(static, *bucket.inputs)

        with capture_refusals() as refusals:
            result = step().clone()
        try:
            if refusals:
                raise CannotCapture(refusals[0])
            # What the eager run derived must be derived again inside the graph, from unspoilt inputs.
            static.memo.clear()
            self._fill(bucket, batch, inputs)
            graph = self._new_graph()
            bucket.captured = graph, graph.capture(step, static)
            logger.debug("captured the decode graph for %d sequences", len(static))
        except CannotCapture as reason:
            fallbacks.record(fallbacks.GRAPH, str(reason))
            self._max_batch = 0
            self.clear()
        return result
