"""The kernels of the recurrent ops, on each of their paths."""

from dataclasses import replace

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call
from dlpatch.kernels.inputs import Inputs
from dlpatch.vendors.ascend import vendor
from dlpatch.vendors.ascend.kernels.recurrent import recurrence
from dlpatch.vendors.ascend.simulator.counts import AI_CPU

from ..common import CHIP, not_310p, with_graphs
from .checks import DTYPE, check, check_in_graphs

DECODE, PREFILL = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
DELTA = ops.GatedDeltaSpec(dtype=DTYPE, key_heads=2, value_heads=4, key_dim=32, value_dim=16, chain=3)
SCAN = ops.ScanSpec(dtype=DTYPE, heads=4, head_dim=8, groups=2, state_size=16, chain=3)
LAYERS = {
    "conv": (ops.CausalConv1d, ops.ConvSpec(dtype=DTYPE, channels=48, width=4, chain=3)),
    "delta": (ops.GatedDelta, DELTA),
    "narrow delta": (ops.GatedDelta, replace(DELTA, float32_state=False)),
    "kimi": (ops.GatedDelta, replace(DELTA, decay_by_channel=True, float32_state=False)),
    "scan": (ops.SelectiveScan, SCAN),
    "first mamba": (ops.SelectiveScan, replace(SCAN, head_dim=1, groups=1, decay_by_channel=True)),
}
BY_TOKEN = {
    ops.CausalConv1d: ["x"],
    ops.GatedDelta: ["query", "key", "value", "dt", "beta"],
    ops.SelectiveScan: ["x", "dt", "b", "c"],
}
#: Each row's cached tokens, its new tokens, the slot that it reads and the slot that it writes.
MIXED = [
    *[(0, 70, 1, 2), (70, 9, 2, 3), (79, 1, 3, 1)],  # A prompt that leaves two snapshots on its way.
    *[(8, 1, 5, 4), (9, 1, 4, 6), (10, 1, 6, 5)],
    *[(0, 1, 7, 7), (0, 2, 8, 8), (31, 140, 9, 9), (0, 3, 10, 10)],
]
DRAFTS = [
    [(0, 1, 1, 1), (1, 1, 1, 2), (2, 1, 2, 3), (5, 1, 4, 4), (0, 1, 5, 5)],
    [(2, 1, 2, 1), (3, 1, 1, 2), (6, 1, 4, 4), (7, 1, 4, 6), (8, 1, 6, 9), (0, 1, 7, 7)],
    [(7, 1, 4, 4), (4, 1, 2, 3), (5, 1, 3, 1), (6, 1, 1, 2), (1, 1, 5, 5), (0, 1, 8, 8), (1, 1, 8, 10)],
]


def batch_of(rows):
    reads, writes = torch.tensor([row[2:] for row in rows], dtype=torch.int32).T.contiguous()
    batch = Inputs(DTYPE, vendor.limits()).batch([row[:2] for row in rows], 128)
    return batch.replace(state_reads=reads, state_writes=writes)


def call_of(layer, rows, spoiled=(), **changes):
    """The `spoiled` slots hold NaN from their last owner."""
    (contract, spec), make = LAYERS[layer], Inputs(DTYPE, vendor.limits())
    spec, bias = replace(spec, **changes), [True] * (contract is ops.CausalConv1d)
    arguments = contract._arguments(make, spec, batch_of(rows), len(rows) + 4, DTYPE, *bias)
    arguments["state"][list(spoiled)] = torch.nan
    return Call(contract, spec, arguments, layer)


@pytest.mark.parametrize("layer", LAYERS)
def test_rows_take_effect_in_order_and_new_ones_ignore_their_slot(layer, monkeypatch):
    monkeypatch.setattr(recurrence, "_MOST_CHUNKS", 2)
    assert not check(call_of(layer, MIXED, spoiled=[1, 7, 8, 10]))[AI_CPU]


@pytest.mark.parametrize("layer", ["conv", "narrow delta"])
def test_a_chain_goes_on_where_a_large_batch_is_cut(layer):
    rows = [(5 + n % 3, 1, n + 1 - (n % 3 > 0), n + 1) for n in range(69)]
    assert not check(call_of(layer, rows))[AI_CPU]


@not_310p
@pytest.mark.parametrize("layer", ["delta", "narrow delta", "kimi"])
def test_the_delta_rule_takes_each_op_that_the_release_has(cann, layer, reasons):
    counted = check(call_of(layer, MIXED, spoiled=[1, 7, 8, 10]))
    decodes = {"delta": (), "narrow delta": ("8.5", "9", "9.1"), "kimi": ("9", "9.1")}[layer]
    assert counted[DECODE] == (cann in decodes)
    assert counted[PREFILL] == (3 if cann == "9.1" and layer != "kimi" else 0)
    assert bool(reasons) != bool(counted[DECODE] and counted[PREFILL])


@with_graphs
@pytest.mark.parametrize("layer", LAYERS)
def test_one_graph_serves_any_chains_beside_new_and_padding_rows(layer, device):
    call = call_of(layer, DRAFTS[-1], spoiled=[0, 1, 5, 7, 8])
    counted = check_in_graphs(device, call, BY_TOKEN[call.contract], list(map(batch_of, DRAFTS)))
    assert counted[DECODE] == (3 if layer == "narrow delta" else 0)


@with_graphs
@pytest.mark.parametrize("layer", ["conv", "delta", "narrow delta", "scan"])
def test_a_graph_without_drafts_follows_which_rows_are_new(layer, device):
    steps = [[(max(0, step - slot + 2), 1, slot, slot) for slot in (4, 1, 3)] for step in range(4)]
    call = call_of(layer, steps[0], spoiled=[0, 3, 4], chain=1)
    check_in_graphs(device, call, BY_TOKEN[call.contract], list(map(batch_of, steps)))


def test_a_float32_state_keeps_what_bfloat16_would_lose(reasons):
    call = call_of("delta", [(5, 1, 1, 1)], chain=1)
    placed, on_host = call.to("npu"), call.to("cpu")
    kernel = next(k for k in vendor.kernels() if issubclass(k, ops.GatedDelta))(call.spec, vendor.limits())
    found, expected = placed.run(kernel)[1].cpu(), on_host.run(ops.GatedDelta(call.spec, vendor.limits()))[1]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert ["not used on 310P" in why if CHIP == "310P" else "float32" in why for why in reasons] == [True]
