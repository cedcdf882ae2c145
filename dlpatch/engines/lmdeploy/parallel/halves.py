"""Micro-batch overlap: lmdeploy interleaves two halves, and one's tokens travel while the other computes.

A decode step that a graph serves runs whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, distributed

from dlpatch.engines.lmdeploy.parallel.replicas import Replicas
from dlpatch.engines.lmdeploy.runner.batch import StepMetadata
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.cuda import CudaView
from dlpatch.engines.shared.layers.exchange import Exchange
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.deepseek_v2 import DeepseekV2Model
    from lmdeploy.pytorch.nn.moe.default import FusedMoE

    from dlpatch.engines.lmdeploy.parallel.groups import Group

__all__ = ["Halves", "part_of", "running"]

_State = dict[str, Any]


def part_of(step: StepMetadata, start: int, stop: int) -> StepMetadata:
    """Returns the metadata of these sequences."""
    batch, rows = step.batch, slice(start, stop)
    part = batch.replace(
        query_lens=batch.query_lens[rows],
        kv_lens=batch.kv_lens[rows],
        block_table=batch.block_table[rows],
        slots=batch.slots[batch.query_starts[start] : batch.query_starts[stop]],
    )
    return StepMetadata(part, step.is_decoding)


class Halves:
    """Gives one model's experts the phases that lmdeploy's schedule calls."""

    def __init__(self, context: Context, replicas: Replicas, host_group: Any) -> None:
        self._replicas, self._host_group, self._cuda = replicas, host_group, CudaView(context)
        self._stream = self._cuda.Stream()
        # Each half's tokens on every rank. The halves take turns at each layer.
        self._turns: Iterator[Sequence[int]] = iter(())

    def bind_model(self, model: DeepseekV2Model) -> None:
        def forward(**inputs: Any) -> Any:
            if self._replicas.graph_size():
                return model.forward(**inputs)
            token = running.set(self)
            try:
                return type(model).forward_microbatch(model, **inputs)
            finally:
                running.reset(token)

        model.forward_microbatch = forward

    def bind_experts(self, layer: FusedMoE, group: Group, exchange: Exchange) -> None:
        phases = {"dispatch": self._send, "combine": self._bring_back}
        methods = cast("dict[str, Any]", vars(layer))
        methods.update({name: partial(phase, group, exchange) for name, phase in phases.items()})
        methods.update(before_dispatch=lambda state: state, gemm=partial(_compute, layer), wait=self._wait)

    def split(self, split_input: Callable[[StepMetadata], Any], step: StepMetadata) -> Any:
        # The phase decides the order of the collectives, so it must be that of all replicas.
        is_decoding, batch = self._replicas.all_decode(), step.batch
        # lmdeploy reads these on the host.
        starts, lengths = torch.tensor([batch.query_starts[:-1], batch.query_lens], device="cpu")
        halves, *schedule = split_input(StepMetadata(batch, is_decoding, starts, lengths))
        own = torch.tensor([len(half["attn_metadata"].batch.slots) for half in halves], device="cpu")
        tokens = [torch.empty_like(own) for _ in range(distributed.get_world_size(self._host_group))]
        distributed.all_gather(tokens, own, group=self._host_group)
        self._turns = cycle(torch.stack(tokens, 1).tolist())
        return halves, *schedule

    def _send(self, group: Group, exchange: Exchange, state: _State) -> _State:
        x, weights, ids = state["hidden_states"], state["topk_weights"], state["topk_idx"].int()
        result: _State = {"inputs": (x, weights, ids)}
        with self._replicas.with_tokens(next(self._turns)), self._aside(result):
            result["sent"] = exchange.send(group.counts(), *group.shares(x, weights, ids))
        return result

    def _bring_back(self, group: Group, exchange: Exchange, state: _State) -> _State:
        with self._aside(result := dict(state)):
            share = exchange.bring_back(state["sent"], state["outputs"])
        result["share"] = share, group
        return result

    @contextmanager
    def _aside(self, state: _State) -> Iterator[None]:
        """Runs the block on the second stream. `state` keeps its tensors alive until `_wait`."""
        self._stream.wait_stream(self._cuda.current_stream())
        with self._cuda.stream(self._stream):
            yield
        state["done"] = self._stream.record_event()

    def _wait(self, state: _State) -> bool:
        self._cuda.current_stream().wait_event(state["done"])
        if "share" in state:
            share, group = state["share"]
            state["hidden_states"] = group.joined(share, len(state["inputs"][0]))
        return True


def _compute(layer: FusedMoE, state: _State) -> _State:
    def on_what_came(experts: Any, x: Tensor, weights: Tensor, ids: Tensor, *held: Any) -> Any:
        return state["sent"].through(experts, *held)

    with overridden(layer.impl, "across_ranks", on_what_came):
        return state | {"outputs": layer.forward(*state["inputs"])}


#: Set while a model runs in halves.
running: ContextVar[Halves] = ContextVar("running")
