"""Checks of `dispatch` and `combine` among real ranks, for any vendor. Each rank's process makes them."""

import multiprocessing
from dataclasses import replace

import torch
from torch import distributed

from dlpatch.engines.shared.layers.exchange import Exchange
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import copy_to, difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.ops.experts.plain import routed_tokens


def on_ranks(ranks, work, *arguments):
    """Runs `work(rank, *arguments)` in forked processes, and ends the others if one fails."""
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=work, args=(rank, *arguments), daemon=True) for rank in range(ranks)]
    for child in children:
        child.start()
    while (codes := {child.exitcode for child in children}) != {0}:
        assert codes <= {None, 0}, "a rank has failed"
        next((child for child in children if child.is_alive()), children[0]).join(0.05)


class Layer:
    """One rank's share of some experts, beside the reference with all of them."""

    def __init__(self, context, hosts, contract, spec, **exchange):
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        self.spec, self.device = spec, context.device.torch_device
        self.make = Inputs(spec.dtype, context.limits)
        sizes = {"experts": spec.experts, "hidden_size": spec.hidden_size, "top_k": 3, "ranks": ranks}
        exchange = ops.ExchangeSpec(dtype=spec.dtype, **sizes, **exchange)
        self.exchange = Exchange(context, exchange, distributed.group.WORLD, hosts)
        held = exchange.held_by(rank)
        self.experts = context.build(contract, replace(spec, local=(held.start, held.stop)))
        self.whole = contract(spec, context.limits)
        self.all_weights, self.weights = [], []
        for weight in contract.example(self.make, spec).values():
            if contract.packs:
                own = tuple(part[held.start : held.stop] for part in weight)
                self.all_weights.append(self.whole.prepare(*weight))
                self.weights.append(self.experts.prepare(*copy_to(own, self.device)))
            else:
                self.all_weights.append(weight)
                self.weights.append(weight[held.start : held.stop].to(self.device))

    def tokens(self, counts):
        routed = routed_tokens(self.make, self.spec, sum(counts))
        return [each.split(counts)[distributed.get_rank()] for each in routed.values()]

    def run(self, counts, tokens):
        return self.exchange(self.experts, counts, *tokens, *self.weights)

    def assert_right(self, result, tokens):
        error, problem = difference([result], [self.whole(*tokens, *self.all_weights)])
        assert error <= 2 * self.whole.tolerance(self.spec.dtype), (self.spec, error, problem)

    @torch.inference_mode()
    def check(self, *loads):
        for counts in loads:
            tokens = self.tokens(counts)
            self.assert_right(self.run(counts, [each.to(self.device) for each in tokens]), tokens)
