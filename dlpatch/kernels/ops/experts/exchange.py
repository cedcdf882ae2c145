"""Sending tokens to the ranks that hold their experts, and bringing the results back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.peers import Echoes, Peers

__all__ = ["Combine", "Dispatch", "Dispatched", "ExchangeSpec", "TakesGroups"]


@dataclass(frozen=True, kw_only=True)
class ExchangeSpec(Spec):
    #: Physical experts of the whole model.
    experts: int
    hidden_size: int
    top_k: int
    #: The ranks that have different tokens.
    ranks: int
    #: These ranks hold equal runs of whole experts, in their order, and no other rank holds any.
    divided: bool = True
    #: A token may name one expert twice.
    repeats: bool = False
    #: The routing weights scale each expert's input, and so must reach the experts.
    weights_inputs: bool = False

    def held_by(self, rank: int) -> range:
        """Returns the experts of which that rank may hold a part."""
        each = self.experts // self.ranks
        return range(rank * each, (rank + 1) * each) if self.divided else range(self.experts)


class Dispatched(NamedTuple):
    """What one rank's experts get: tokens with their `routing`, or rows in groups with their `counts`."""

    rows: Tensor
    #: The weights and ids of the rows, as `Experts` takes them.
    routing: tuple[Tensor, Tensor] | None = None
    #: int64 [held]: how many rows each expert has, in their order. The rows after those hold anything.
    counts: Tensor | None = None
    #: What the kernel of `Combine` needs to find the way back.
    route: tuple[Tensor, ...] = ()

    def routing_for(self, held: range) -> tuple[Tensor, Tensor]:
        """Returns weights and ids in either form. A row of a group has one expert, and a weight of 1."""
        if self.routing is not None:
            return self.routing
        assert self.counts is not None
        # Some devices add up integers slowly.
        ends = self.counts.float().cumsum(0)
        places = torch.arange(len(self.rows), dtype=torch.float32, device=self.rows.device)[:, None]
        ids = (places >= ends[:-1]).sum(1, keepdim=True, dtype=torch.float32) + held.start
        return (places < ends[-1]).float(), ids.int()


class TakesGroups(ABC):
    """A base for a kernel of experts that need not sort rows which come in groups already."""

    @abstractmethod
    def of_groups(self, rows: Tensor, counts: Tensor, gate_up: Any, down: Any) -> Tensor:
        """Returns the output of each row's expert. The arguments are as in `Dispatched` and `Experts`."""


def _rows_by_rank(op: Op[ExchangeSpec], peers: Peers) -> list[int]:
    counts = list(peers.counts)
    return [max(counts)] * len(counts) if op.limits.equal_tokens_across_ranks else counts


class Dispatch(Op[ExchangeSpec]):
    """Returns what this rank's experts must compute, out of the tokens of all `peers`. Each of them calls it.

    x is [tokens, hidden], and weights and ids are `MoeRouting`'s. The reference gathers every token. A kernel
    may send each row only to its expert's rank, and comes with a kernel of `Combine` for the same specs.
    """

    name = "dispatch"
    #: The most tokens of the busiest rank that a kernel sends by itself. It gathers any more.
    max_tokens = 0

    def connect(self, peers: Peers) -> Peers:
        """Returns the peers to pass to both ops, with any `link` that the kernels need. All call it once."""
        return peers

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, peers: Peers) -> Dispatched:
        counts = _rows_by_rank(self, peers)
        # Ids are exact in float32, so one collective carries both.
        routing = torch.cat((weights.float(), ids.float()), 1)
        if missing := counts[peers.rank] - len(x):
            x, routing = (functional.pad(rows, (0, 0, 0, missing)) for rows in (x, routing))
        weights, ids = peers.gather(routing, counts).chunk(2, 1)
        return Dispatched(peers.gather(x, counts), (weights.contiguous(), ids.int()))

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        # The sum of each expert's rows depends neither on their order nor on their form.
        got, held = Dispatched(*result), self.spec.held_by(arguments["peers"].rank)
        weights, ids = got.routing_for(held)
        experts = torch.arange(held.start, held.stop, device=ids.device)
        uses = ((ids[..., None] == experts) & (weights[..., None] != 0)).sum(1).float()
        return [uses.T @ got.rows.float().masked_fill(uses.sum(1, keepdim=True) == 0, 0)]

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for spec, peers in _meetings(make):
            yield spec, _routed(make, spec, peers), f"rank {peers.rank} of {peers.counts}"

    @classmethod
    def trial(cls, make: Inputs, spec: ExchangeSpec) -> Cases:
        yield spec, _routed(make, spec, _trial_peers(spec)), "one rank alone"


class Combine(Op[ExchangeSpec]):
    """Returns the weighted sum of all experts for this rank's tokens, [tokens, hidden].

    outputs has the experts' result for each row that `Dispatch` gave, and route is from there too. weights
    and ids are this rank's own. Gathered rows have no route: the reference adds them up over the ranks.
    """

    name = "combine"
    overwrites = ("outputs",)

    def __call__(
        self, outputs: Tensor, weights: Tensor, ids: Tensor, peers: Peers, route: tuple[Tensor, ...] = ()
    ) -> Tensor:
        return peers.scatter_sums(outputs, _rows_by_rank(self, peers))[: len(ids)]

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        for spec, peers in _meetings(make):
            yield spec, _computed(make, spec, peers), f"rank {peers.rank} of {peers.counts}"

    @classmethod
    def trial(cls, make: Inputs, spec: ExchangeSpec) -> Cases:
        yield spec, _computed(make, spec, _trial_peers(spec)), "one rank alone"


def _meetings(make: Inputs) -> Iterator[tuple[ExchangeSpec, Peers]]:
    plain = ExchangeSpec(dtype=make.dtype, experts=12, hidden_size=1024, top_k=3, ranks=2)
    yield plain, Echoes(0, (16, 16))
    yield replace(plain, ranks=4), Echoes(2, (1, 0, 5, 67))
    yield replace(plain, ranks=3, hidden_size=36, divided=False), Echoes(1, (7, 2, 1))
    yield plain, Echoes(1, (3, 0))


def _trial_peers(spec: ExchangeSpec) -> Peers:
    return Echoes(0, (TRIAL_TOKENS,) + (1,) * (spec.ranks - 1))


def _routed(make: Inputs, spec: ExchangeSpec, peers: Peers) -> dict[str, Any]:
    tokens = peers.counts[peers.rank]
    return {
        "x": make.normal(tokens, spec.hidden_size),
        "weights": make.normal(tokens, spec.top_k, dtype=torch.float32).sigmoid(),
        "ids": make.shuffled(tokens, spec.experts)[:, : spec.top_k].int(),
        "peers": peers,
    }


def _computed(make: Inputs, spec: ExchangeSpec, peers: Peers) -> dict[str, Any]:
    rows = max(peers.counts) * spec.ranks if make.limits.equal_tokens_across_ranks else sum(peers.counts)
    _, *others = _routed(make, spec, peers).items()
    return {"outputs": make.normal(rows, spec.hidden_size), **dict(others)}
