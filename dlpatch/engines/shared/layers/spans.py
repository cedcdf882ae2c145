"""Attention in which the tokens of an image also see the later ones of that image."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.errors import DlpatchError
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["ImageAttention", "ImageRun", "image_runs", "spans"]


class ImageRun(NamedTuple):
    """The tokens of one image that a step computes. They reach to the image's end."""

    #: The first one's place among the step's tokens.
    token: int
    #: The first one's place in its sequence.
    position: int
    length: int

    @property
    def tokens(self) -> slice:
        return slice(self.token, self.token + self.length)

    @property
    def stop(self) -> int:
        return self.position + self.length


def image_runs(
    query_lens: Sequence[int], kv_lens: Sequence[int], ranges: Iterable[Iterable[tuple[int, int]]]
) -> tuple[ImageRun, ...]:
    """Returns the runs of a step. `ranges` has, for each sequence, the start and the stop of each image.

    A step may begin inside an image, after a cached prefix. Raises `DlpatchError` if it ends inside one.
    """
    runs, first_token = [], 0
    for new, total, images in zip(query_lens, kv_lens, ranges, strict=True):
        cached = total - new
        for start, stop in images:
            if start < total < stop:
                raise DlpatchError(
                    f"The engine cut a prompt at token {total}, inside an image whose tokens must see each "
                    f"other ({start} to {stop}). Switch chunked prefill off."
                )
            # An image's last token sees no later one, so a decode step never has a run.
            if stop <= total and (position := max(start, cached)) < stop - 1:
                runs.append(ImageRun(first_token + position - cached, position, stop - position))
        first_token += new
    return tuple(runs)


def spans(runs: Iterable[ImageRun], window: int | None) -> tuple[list[int], list[int]]:
    """Returns the firsts and the stops of `SpanAttention` for the tokens of the runs.

    A window limits how far back a token sees, also within its image, but not how far ahead.
    """
    tokens = [(position, run.stop) for run in runs for position in range(run.position, run.stop)]
    return [max(0, at + 1 - window) if window else 0 for at, _ in tokens], [stop for _, stop in tokens]


class ImageAttention:
    """Attends again for the tokens of images, after a layer's causal attention has served the whole step.

    So text stays on the causal kernel, and a step without images is unchanged. `spec` is that of the layer,
    whose cache must be in the model's dtype.
    """

    def __init__(self, context: Context, spec: contracts.AttentionSpec) -> None:
        self._window = spec.sliding_window
        self._attend = context.build(contracts.SpanAttention, replace(spec, sliding_window=None))

    def __call__(
        self,
        output: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: Batch,
        runs: tuple[ImageRun, ...],
    ) -> Tensor:
        """Overwrites those rows of `output`, [tokens, heads, head_dim], and returns it."""
        if not runs:
            return output
        key = ImageAttention, self._window
        if key not in batch.memo:
            batch.memo[key] = *spans(runs, self._window), _batch_of_runs(batch, runs)
        queries = torch.cat([query[run.tokens] for run in runs])
        attended = self._attend(queries, key_cache, value_cache, *batch.memo[key])
        for run, rows in zip(runs, attended.split([run.length for run in runs]), strict=True):
            output[run.tokens] = rows
        return output


def _batch_of_runs(batch: Batch, runs: Sequence[ImageRun]) -> Batch:
    rows = [bisect_right(batch.query_starts, run.token) - 1 for run in runs]
    return Batch(
        [run.length for run in runs],
        [run.stop for run in runs],
        torch.stack([batch.block_table[row] for row in rows]),
        torch.cat([batch.slots[run.tokens] for run in runs]),
    )
