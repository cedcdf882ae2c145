"""Checks that a vendor's graphs follow the lengths, blocks and inputs of each step, and run it once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import copy_to, difference
from dlpatch.kernels.conformance.checker import Checker, Result
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.graph import Graph
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Spec

__all__ = ["check_graphs"]

_HEADS, _DIM, _LONGEST = 2, 128, 300
# Cached tokens of each sequence. The first step warms up and the second is captured. The others replay it
# longer, full, and shorter again.
_STEPS = ([2, 19, 0], [3, 20, 1], [140, 2, 17], [_LONGEST - 1, 127, 128, 0], [5, 6, 7])


def _attention_step(
    spec: ops.AttentionSpec, build: Callable[[Any, Spec], Any], caches: tuple[Tensor, ...], counter: Tensor
) -> Callable[[ops.Batch, Tensor], Tensor]:
    write = build(ops.CacheWrite, ops.CacheSpec(dtype=spec.dtype, kv_heads=_HEADS, head_dim=_DIM))
    attend = build(ops.PagedAttention, spec)

    def step(batch: ops.Batch, projected: Tensor) -> Tensor:
        counter.add_(1)
        query, key, value = projected.chunk(3, 1)
        write(key, value, *caches, batch)
        result: Tensor = attend(query, key, value, *caches, batch)
        return result

    return step


@torch.inference_mode()
def check_graphs(checker: Checker, new_graph: Callable[[], Graph], dtype: torch.dtype) -> Result:
    """Runs a few decode steps of one attention layer through graphs, beside the reference."""
    limits = checker.dispatcher.limits
    make, block_size = Inputs(dtype, limits), limits.block_size(16)
    max_blocks = -(-_LONGEST // block_size)
    spec = ops.AttentionSpec(dtype=dtype, heads=_HEADS, kv_heads=_HEADS, head_dim=_DIM, scale=0.15)
    on_host = tuple(make.normal(4 * max_blocks + 1, block_size, _HEADS, _DIM) for _ in range(2))
    reference = _attention_step(spec, lambda contract, spec: contract(spec, limits), on_host, torch.zeros(1))
    counter = torch.zeros(1, device=checker.device)
    tolerance = ops.PagedAttention.tolerance(dtype)
    result = Result(fallbacks.GRAPH, str(dtype).removeprefix("torch."), tolerance)
    with fallbacks.diverted() as reasons:
        step = _attention_step(spec, checker.dispatcher.build, copy_to(on_host, checker.device), counter)
        graphs = DecodeGraphs(
            step, new_graph, max_batch=4, max_blocks=max_blocks, block_size=block_size, spare_block=0
        )
        for cached in _STEPS:
            arguments = make.batch([(n, 1) for n in cached], block_size), make.normal(len(cached), 6, _DIM)
            try:
                counter.zero_()
                outcome = difference([graphs(*copy_to(arguments, checker.device))], [reference(*arguments)])
                if (runs := int(counter.item())) != 1:
                    outcome = math.inf, f"the step took effect {runs} times; check Graph.runs_while_capturing"
            except Exception as error:
                outcome = math.inf, f"{type(error).__name__}: {error}"
            result.add_case(f"cached tokens {cached}", *outcome)
            result.add_fallbacks(reasons)
    return result
