"""A model whose step adds 1 to a state, for the tests of every vendor's graphs."""

import torch

from dlpatch.kernels import fallbacks
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.graph import refuse_capture

STEPS = 5


def read_on_the_host(state):
    state.item()


def refuse(state):
    refuse_capture("an odd op")


def count_steps(new_graph, device="cpu", interrupt=None, from_call=2):
    """Returns each step's result, how often Python ran the model, and why it ran eagerly if it did.

    `interrupt` is called in the middle of the step, from that call of the model on.
    """
    before, after = torch.zeros(1, device=device), torch.zeros(1, device=device)
    calls = 0

    def forward(batch, x):
        nonlocal calls
        calls += 1
        before.add_(1)
        if interrupt and calls >= from_call:
            interrupt(before)
        after.add_(1)
        return x.mul_(2) + (before + after) / 2

    graphs = DecodeGraphs(forward, new_graph, max_batch=1, max_blocks=1, block_size=4, spare_block=0)
    table, slots = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[1]], [4]))
    with fallbacks.diverted() as reasons:
        steps = (graphs(Batch([1], [1], table, slots), torch.ones(1, device=device)) for _ in range(STEPS))
        return [result.item() - 2 for result in steps], calls, reasons


def assert_each_step_counts_once(new_graph, device="cpu"):
    # Python runs the model to warm up and to capture. The other steps are replays.
    assert count_steps(new_graph, device) == ([1, 2, 3, 4, 5], 2, [])


def assert_each_step_counts_once_when_refused(new_graph, interrupt, device="cpu"):
    for from_call in (1, 2):
        results, calls, reasons = count_steps(new_graph, device, interrupt, from_call)
        assert (results, len(reasons)) == ([1, 2, 3, 4, 5], 1), (results, reasons)
        assert calls >= STEPS
