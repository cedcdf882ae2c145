"""Experts that serve the tokens of several ranks: `dispatch`, the experts, and `combine`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.experts import ExpertsCall
from dlpatch.env import logger
from dlpatch.errors import VendorError
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.ops.experts.exchange import Combine, Dispatch, Dispatched, ExchangeSpec, TakesGroups
from dlpatch.kernels.peers import Peers

__all__ = ["Exchange", "Sent", "exchange_among"]


@dataclass(frozen=True)
class Sent:
    """An exchange that is under way: what this rank's experts got, and the routing of its own tokens."""

    got: Dispatched
    held: range
    weights: Tensor
    ids: Tensor
    peers: Peers

    def through(self, experts: ExpertsCall, gate_up: Any, down: Any) -> Tensor:
        """Returns the outputs of this rank's experts."""
        got = self.got
        if got.counts is not None and isinstance(experts, TakesGroups):
            return experts.of_groups(got.rows, got.counts, gate_up, down)
        return experts(got.rows, *got.routing_for(self.held), gate_up, down)


@cache
def exchange_among(context: Context, spec: ExchangeSpec, group: Any, host_group: Any) -> Exchange:
    """Returns the exchange that all layers of this spec share. Every rank of the group must call it."""
    return Exchange(context, spec, group, host_group)


class Exchange:
    """The two ops, on which the ranks have agreed: the vendor's kernels on all of them, or on none.

    `group` is on the vendor's backend, and `host_group` has the same ranks on gloo.
    """

    def __init__(self, context: Context, spec: ExchangeSpec, group: Any, host_group: Any) -> None:
        self._context, self._spec, self._host_group = context, spec, host_group
        self._peers = Peers(distributed.get_rank(group), (), group)
        self._dispatch, self._combine = context.build(Dispatch, spec), context.build(Combine, spec)
        if not context.dispatcher.offers(Dispatch):
            return
        sizes = self._of_all_ranks(0 if (reason := self._why_not_here()) else self._dispatch.max_tokens)
        if len(set(sizes)) > 1:
            reason = reason or f"the ranks' settings differ, so that they could send {sizes} tokens"
        if not reason and sizes[0]:
            self._peers = self._dispatch.connect(self._peers)
            reason = self._refusal()
        if reason:
            fallbacks.record(Dispatch.name, reason)
            self._dispatch, self._combine = Dispatch(spec, context.limits), Combine(spec, context.limits)

    def __call__(
        self,
        experts: ExpertsCall,
        counts: Sequence[int],
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Any,
        down: Any,
    ) -> Tensor:
        """Returns what `experts` would give with every rank's weights. `counts` has each rank's tokens."""
        sent = self.send(counts, x, weights, ids)
        return self.bring_back(sent, sent.through(experts, gate_up, down))

    def send(self, counts: Sequence[int], x: Tensor, weights: Tensor, ids: Tensor) -> Sent:
        """Does the first part of a call, for an engine that runs the three apart."""
        peers = replace(self._peers, counts=counts)
        got = self._dispatch(x, weights, ids, peers)
        return Sent(got, self._spec.held_by(peers.rank), weights, ids, peers)

    def bring_back(self, sent: Sent, outputs: Tensor) -> Tensor:
        """Does the last part. `outputs` are from `Sent.through`."""
        return self._combine(outputs, sent.weights, sent.ids, sent.peers, sent.got.route)

    def _why_not_here(self) -> str | None:
        ops: tuple[object, object] = self._dispatch, self._combine
        if not isinstance(ops[0], Dispatch) or not isinstance(ops[1], Combine):
            return "DLPATCH_COMPARE cannot check a call that needs several ranks"
        if (type(ops[0]) is Dispatch) != (type(ops[1]) is Combine):
            return "its kernel and that of combine work only together"
        return None

    def _of_all_ranks(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self._spec.ranks
        distributed.all_gather_object(values, value, group=self._host_group)
        return values

    def _refusal(self) -> str | None:
        """Tries the kernels on all ranks together. Raises `VendorError` if they are wrong."""
        trial, spec = self._context.dispatcher.trial, self._spec
        if not all(self._of_all_ranks(trial is not None)):
            return None
        error, refusal = 0.0, None
        try:
            error = self._error()
        except RuntimeError as refused:
            refusal = f"the device refuses its kernel for {spec}: {fallbacks.one_line(refused)}"
        errors, refusals = zip(*self._of_all_ranks((error, refusal)), strict=True)
        if not any(refusals) and max(errors) > 4 * Combine.tolerance(spec.dtype):
            message = (
                f"The dispatch and combine kernels give wrong results on these devices for {spec} (error "
                f"{max(errors):.2g}). To start without them, set DLPATCH_REFERENCE=dispatch,combine."
            )
            if trial and trial.stops:
                raise VendorError(message)
            logger.warning("%s", message)
        return next(filter(None, refusals), None)

    def _error(self) -> float:
        """Runs uneven loads through experts that each multiply by a number of their own."""
        spec, make, rank = self._spec, Inputs(self._spec.dtype, self._context.limits), self._peers.rank
        counts = [min(1 + each % 3, self._dispatch.max_tokens) for each in range(spec.ranks)]
        own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        with torch.device("cpu"):
            x = make.normal(sum(counts), spec.hidden_size)[own]
            weights = make.normal(sum(counts), spec.top_k, dtype=torch.float32).sigmoid()[own]
            ids = make.shuffled(sum(counts), spec.experts)[own, : spec.top_k].int()

        def scaled(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            return (rows * (weights * (ids.float() + 1).sin()).sum(1, keepdim=True)).to(rows.dtype)

        def own_experts(rows: Tensor, weights: Tensor, ids: Tensor, *unused: None) -> Tensor:
            held = spec.held_by(rank)
            share = (ids >= held.start) & (ids < held.stop) if spec.divided else 1 / spec.ranks
            return scaled(rows, weights * share, ids)

        device = self._context.device.torch_device
        result = self(own_experts, counts, x.to(device), weights.to(device), ids.to(device), None, None)
        return difference([result], [scaled(x, weights, ids)])[0]
