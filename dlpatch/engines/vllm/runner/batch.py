"""Turns the scheduled parts into the tensors of one forward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlpatch.engines.vllm.runner.sequences import Part
from dlpatch.kernels.batch import Batch

#: vLLM's block pool keeps this one back, so padding and idle steps may write to it.
SPARE_BLOCK = 0


@dataclass(slots=True)
class Step:
    batch: Batch
    tokens: Tensor
    positions: Tensor
    #: Takes the place of `tokens` where some of them stand for images.
    embedded: Tensor | None = None


def build_step(parts: list[Part], block_size: int, device: torch.device) -> Step:
    tokens: list[int] = []
    positions: list[int] = []
    query_lens: list[int] = []
    kv_lens: list[int] = []
    owners: list[NDArray[np.int32]] = []
    for part in parts:
        stop = part.start + len(part.tokens)
        tokens += part.tokens
        positions += range(part.start, stop)
        if part.drafts:
            # As rows of one token, drafts keep the step a decode: graphs apply, and it may share a batch.
            query_lens += [1] * len(part.tokens)
            kv_lens += range(part.start + 1, stop + 1)
            owners += [part.sequence.blocks] * len(part.tokens)
        else:
            query_lens.append(len(part.tokens))
            kv_lens.append(stop)
            owners.append(part.sequence.blocks)

    table = np.full((len(owners), max(map(len, owners))), SPARE_BLOCK, dtype=np.int32)
    for row, blocks in zip(table, owners, strict=True):
        row[: len(blocks)] = blocks
    where = np.array(positions)
    block_of_token = table[np.arange(len(owners)).repeat(query_lens), where // block_size]
    slots = (block_of_token * block_size + where % block_size).astype(np.int32)

    def upload(array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(device)

    batch = Batch(query_lens, kv_lens, upload(table), upload(slots))
    return Step(batch, upload(np.array(tokens)), upload(where))


def idle_step(device: torch.device) -> Step:
    """A decode of one token that belongs to no request."""
    zero = torch.zeros(1, dtype=torch.long, device=device)
    return Step(Batch([1], [1], zero.int()[None], zero.int()), zero, zero)


def pad_decode(step: Step, rows: int) -> Step:
    """Adds idle tokens. Zero is their token, position, block and slot alike."""
    batch, extra = step.batch, rows - len(step.batch)

    def pad(x: Tensor) -> Tensor:
        return torch.cat((x, x.new_zeros(extra, *x.shape[1:])))

    padded = Batch([1] * rows, [*batch.kv_lens, *[1] * extra], pad(batch.block_table), pad(batch.slots))
    return Step(padded, pad(step.tokens), pad(step.positions))
