"""The captures at start, and the ranks' agreement. Each rank is a thread, with a context of its own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.resources import warm_up as module
from dlpatch.errors import VendorError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import CannotCapture, Graph, refuse_capture
from dlpatch.kernels.layouts import note_rearranged
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.device import Device
from dlpatch.vendors.interface import Vendor

NORM = ops.NormSpec(dtype=torch.float32, size=8, eps=1e-6)
LINEAR = ops.LinearSpec(dtype=torch.float32, in_features=8, out_features=8)


class Norm(ops.RmsNorm):
    pass


class Experts(ops.Experts):
    pass


class Packs(ops.W8A8Linear):
    def prepare(self, weight, scale):
        return weight.T, scale


class Rank(Vendor):
    """A rank with a model. It is also its own trial, which refuses the ops in `refused`."""

    name, device_type = "acme", "cpu"

    def __init__(self, *, streams=99, refused=(), at_start=True, odd_op=False):
        self.streams, self.refused, self.odd_op = streams, refused, odd_op
        #: What would be collectives: the size of each eager step, and of each replay.
        self.ran, self.captured = [], []
        self.context = Context(self, Limits(captures_graphs=True, captures_at_start=at_start))
        self.context.dispatcher.trial = self
        self.models = [self.new_model()]

    def detect(self):
        return False

    def kernels(self):
        return [Norm, Experts, Packs]

    def refusal(self, kernel, spec):
        return "it is refused" if kernel.name in self.refused else None

    def device(self):
        rank = self

        class Recording(Graph):
            def capture(self, step, batch):
                if len(rank.captured) >= rank.streams:
                    raise CannotCapture("no stream is left")
                output = step()
                rank.captured.append(rank.ran.pop())
                return output

            def replay(self, batch):
                rank.ran.append(f"replay of {len(batch)}")

        device = Device("cpu")
        device.new_graph, device.memory = Recording, lambda: (0, 0)
        return device

    def new_model(self):
        def forward(batch, x):
            if self.odd_op:
                refuse_capture("an odd op")
            self.ran.append(len(batch))
            return x

        return self.context.decode_graphs(forward, max_batch=6, max_blocks=1, block_size=4, spare_block=0)

    def step(self, size=1):
        self.ran, blocks = self.ran if size == 1 else [], torch.zeros(size, 1, dtype=torch.int32)
        for model in self.models:
            model(Batch([1] * size, [1] * size, blocks, blocks[:, 0]), torch.zeros(size))
        return self.ran


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(fallbacks, "_recorded", {})
    monkeypatch.setattr(fallbacks, "listeners", [])

    def start(*ranks):
        board, barrier, thread = (
            [None] * len(ranks),
            threading.Barrier(len(ranks), timeout=60),
            threading.local(),
        )

        def gather(value):
            board[thread.rank] = copy.deepcopy(value)
            barrier.wait()
            values = list(board)
            barrier.wait()
            return values

        def run(index):
            thread.rank = index
            try:
                module.warm_up(ranks[index].context, ranks[index].step)
            except VendorError:
                barrier.abort()
                raise

        monkeypatch.setattr(module, "gather", gather)
        with ThreadPoolExecutor(len(ranks)) as pool:
            list(pool.map(run, range(len(ranks))))
        return {reason for _, reason in fallbacks.recorded()}

    return start


def test_every_size_is_captured_at_start_and_the_first_step_is_a_replay(start):
    assert start(rank := Rank()) == set()
    assert rank.captured == rank.context.graph_sizes(6) == [6, 4, 2, 1]
    assert rank.step(3) == ["replay of 4"]


def test_a_vendor_that_captures_later_pays_for_one_step(start):
    start(rank := Rank(at_start=False))
    assert (rank.ran, rank.captured, rank.context.graph_sizes(6)) == ([1], [], [])
    assert [rank.step(3), rank.step(3)] == [[4], ["replay of 4"]]


@pytest.mark.parametrize(
    ("fault", "reason"), [({"streams": 1}, "no stream is left"), ({"odd_op": True}, "an odd op")]
)
def test_if_one_rank_cannot_capture_all_stay_in_step_and_decode_eagerly(start, fault, reason):
    ranks = Rank(), Rank(**fault)
    assert start(*ranks) == {reason, f"on rank 1, {reason}"}
    assert ranks[0].ran == ranks[1].ran
    assert [rank.step(3) for rank in ranks] == [[3], [3]]


def test_a_drafter_that_only_the_last_stage_has_fails_alone(start):
    first, last = Rank(), Rank(streams=5)
    last.models.append(last.new_model())
    start(first, last)
    assert [first.step(3), last.step(3)] == [["replay of 4"], ["replay of 4", 3]]


def test_a_rank_whose_capture_fails_later_still_pads_as_the_others_do(start):
    ranks = Rank(), Rank(streams=4)
    start(*ranks)
    for rank in ranks:
        rank.models[0].clear()
    assert [[rank.step(3) for _ in range(3)] for rank in ranks] == [[[4], *[["replay of 4"]] * 2], [[4]] * 3]


def test_a_kernel_that_one_device_refuses_runs_on_no_rank(start):
    def experts(rank, *local):
        sizes = {"experts": 8, "hidden_size": 8, "intermediate_size": 8}
        return rank.context.build(ops.Experts, ops.ExpertsSpec(dtype=torch.float32, local=local, **sizes))

    first, second, other_stage = Rank(), Rank(refused=("rms_norm", "experts")), Rank()
    built = [rank.context.build(ops.RmsNorm, NORM) for rank in (first, second)]
    built += [experts(first, 0, 4), experts(second, 4, 8), other_stage.context.build(ops.W8A8Linear, LINEAR)]
    assert start(first, second, other_stage) == {"it is refused", "on rank 1, it is refused"}
    assert list(map(type, built)) == [ops.RmsNorm, ops.RmsNorm, ops.Experts, ops.Experts, Packs]
    assert type(other_stage.context.build(ops.RmsNorm, NORM)) is ops.RmsNorm


def test_a_weight_that_the_kernel_has_rearranged_is_made_plain_for_the_reference(start):
    ranks, weight = (Rank(), Rank(refused=("rms_norm",))), torch.ones(8)
    for rank in ranks:
        rank.context.build(ops.RmsNorm, NORM)
    note_rearranged(weight.neg_(), torch.Tensor.neg_)
    start(*ranks)
    assert weight.tolist() == [1] * 8


def test_weights_that_are_packed_for_a_kernel_that_another_rank_lacks_stop_the_start(start):
    ranks = Rank(), Rank(refused=("w8a8_linear",))
    for rank in ranks:
        rank.context.build(ops.W8A8Linear, LINEAR)
    with pytest.raises(VendorError, match=r"on rank 1, it is refused.*DLPATCH_REFERENCE=w8a8_linear"):
        start(*ranks)
