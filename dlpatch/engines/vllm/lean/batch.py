"""Turns the scheduled requests into the tensors of one forward pass. It does not import vLLM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlpatch.engines.vllm.lean.sequences import ScheduledRequest
from dlpatch.engines.vllm.runner.batch import SPARE_BLOCK
from dlpatch.kernels.batch import Batch, Spare

__all__ = ["Step", "build_step", "idle_step", "pad_decode"]


@dataclass(slots=True)
class Step:
    """The inputs of one forward pass."""

    batch: Batch
    tokens: Tensor
    positions: Tensor
    #: It takes the place of `tokens` if some of them stand for images.
    embeddings: Tensor | None = None


def build_step(requests: list[ScheduledRequest], block_size: int, device: torch.device) -> Step:
    tokens: list[int] = []
    positions: list[int] = []
    query_lens: list[int] = []
    kv_lens: list[int] = []
    block_tables: list[NDArray[np.int32]] = []
    for request in requests:
        tokens += request.tokens
        positions += range(request.num_cached_tokens, request.kv_len)
        if request.drafts:
            # As rows of one token, drafts keep the step a decode: graphs apply, and it may share a batch.
            for kv_len in range(request.num_cached_tokens + 1, request.kv_len + 1):
                query_lens.append(1)
                kv_lens.append(kv_len)
                block_tables.append(request.sequence.block_table)
        else:
            query_lens.append(len(request.tokens))
            kv_lens.append(request.kv_len)
            block_tables.append(request.sequence.block_table)

    table = np.full((len(block_tables), max(map(len, block_tables))), SPARE_BLOCK, dtype=np.int32)
    for row, blocks in zip(table, block_tables, strict=True):
        row[: len(blocks)] = blocks
    position_of_token = np.array(positions)
    block_of_token = table[np.arange(len(table)).repeat(query_lens), position_of_token // block_size]
    slots = (block_of_token * block_size + position_of_token % block_size).astype(np.int32)

    def upload(array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(device)

    batch = Batch(query_lens=query_lens, kv_lens=kv_lens, block_table=upload(table), slots=upload(slots))
    return Step(batch, upload(np.array(tokens)), upload(position_of_token))


def idle_step(device: torch.device) -> Step:
    """Returns a decode of one token that belongs to no request. Its token, block and slot are all zero."""
    zero = torch.zeros(1, dtype=torch.long, device=device)
    return Step(
        Batch(query_lens=[1], kv_lens=[1], block_table=zero.int()[None], slots=zero.int()), zero, zero
    )


def pad_decode(step: Step, num_tokens: int, block_size: int) -> Step:
    """Returns the decode step with idle tokens added, so that it has `num_tokens`."""

    def pad(x: Tensor) -> Tensor:
        return torch.cat((x, x.new_zeros(num_tokens - len(x), *x.shape[1:])))

    batch = step.batch.padded(num_tokens, Spare(SPARE_BLOCK, block_size))
    return Step(batch, pad(step.tokens), pad(step.positions))
