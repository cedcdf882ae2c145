"""`dispatch` and `combine` among three ranks over gloo, and how the ranks agree on a vendor's kernels."""

import sys

import pytest
import torch
from torch import distributed

from dlpatch.engines.shared.context import Context
from dlpatch.errors import VendorError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.trial import Trial
from dlpatch.kernels.dispatch import Dispatcher, Switches
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu import vendor
from tests.kernels.exchange.ranks import Layer, on_ranks
from tests.support import processes

SPEC = ops.ExpertsSpec(dtype=torch.float32, experts=6, hidden_size=32, intermediate_size=16)
LOADS = [4, 4, 4], [1, 9, 2], [0, 3, 0]


class Sends(ops.Dispatch):
    max_tokens = 8

    def connect(self, peers):
        return ops.Peers(peers.rank, peers.counts, peers.group, link="made")


class Returns(ops.Combine):
    pass


class Refused(Sends):
    def __call__(self, x, weights, ids, peers):
        if peers.link:
            raise RuntimeError("tiling failed")
        return super().__call__(x, weights, ids, peers)


class Halves(ops.Combine):
    def __call__(self, outputs, weights, ids, peers, route=()):
        return super().__call__(outputs, weights, ids, peers) / (2 if peers.link and peers.rank else 1)


def check(hosts, kernels=(), limits=None, **switches):
    """Returns why the kernel of dispatch is not used."""
    context = Context(vendor, limits or Limits())
    context.dispatcher = Dispatcher("acme", kernels, context.limits, Switches(**switches))
    context.dispatcher.trial = Trial(lambda: "cpu", lambda: None, context.limits, "test", uses_cache=False)
    fallbacks._recorded.clear()
    Layer(context, hosts, ops.Experts, SPEC).check(*LOADS)
    return " ".join(reason for op, reason in fallbacks.recorded() if op == "dispatch")


def run(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    hosts = distributed.new_group(backend="gloo")
    assert "has no kernel" in check(hosts)
    assert "has no kernel" in check(hosts, limits=Limits(equal_tokens_across_ranks=True))
    assert check(hosts, [Sends, Returns]) == ""
    assert "only together" in check(hosts, [Sends, Returns], reference={"combine"})
    named = {"dispatch", "combine"} if rank == 1 else set()
    assert "could send [8, 0, 8] tokens" in check(hosts, [Sends, Returns], reference=named)
    assert "tiling failed" in check(hosts, [Refused, Returns])
    with pytest.raises(VendorError, match="DLPATCH_REFERENCE=dispatch,combine"):
        check(hosts, [Sends, Halves])
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_give_the_results_of_one_and_use_kernels_all_or_none(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, "XDG_CACHE_HOME": tmp_path}
    processes.python("-m", __name__, tmp_path / "store", cwd=processes.ROOT, **variables)


def test_rows_in_groups_get_their_experts_ids_and_the_rest_no_weight():
    weights, ids = ops.Dispatched(torch.empty(6, 1), counts=torch.tensor([0, 3, 0, 1])).routing_for(
        range(4, 8)
    )
    assert (weights.T.tolist(), ids.T.tolist()) == ([[1, 1, 1, 1, 0, 0]], [[5, 5, 5, 7, 7, 7]])


if __name__ == "__main__":
    on_ranks(3, run, sys.argv[1])
