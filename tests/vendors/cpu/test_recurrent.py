"""The recurrent kernels: the order of rows, graphs, real sizes and bad slots."""

import pytest
import torch

from dlpatch.errors import KernelError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call, difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu.graph import CpuGraph
from tests.vendors.cpu.native import native
from tests.vendors.cpu.ragged_layers import stateful

F32, BF16 = torch.float32, torch.bfloat16
SMALL = {
    ops.CausalConv1d: ops.ConvSpec(dtype=F32, channels=70, width=4),
    ops.GatedDelta: ops.GatedDeltaSpec(dtype=F32, key_heads=1, value_heads=2, key_dim=32, value_dim=40),
    ops.SelectiveScan: ops.ScanSpec(dtype=F32, heads=4, head_dim=20, groups=2, state_size=16),
}
EACH_OP = pytest.mark.parametrize("contract", SMALL, ids=lambda contract: contract.name)
DELTA = {"dtype": BF16, "value_heads": 32, "key_dim": 128, "value_dim": 128}
SCAN = {"dtype": BF16, "groups": 8, "state_size": 128}
REAL = {
    "qwen3.5 convolution": (ops.CausalConv1d, ops.ConvSpec(dtype=BF16, channels=8192, width=4)),
    "qwen3.5": (ops.GatedDelta, ops.GatedDeltaSpec(key_heads=16, **DELTA)),
    "kimi-linear": (ops.GatedDelta, ops.GatedDeltaSpec(key_heads=32, decay_by_channel=True, **DELTA)),
    "nemotron-h": (ops.SelectiveScan, ops.ScanSpec(heads=128, head_dim=80, **SCAN)),
    "mamba": (
        ops.SelectiveScan,
        ops.ScanSpec(dtype=BF16, heads=5120, head_dim=1, groups=1, state_size=16, decay_by_channel=True),
    ),
}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def arguments_for(contract, lengths, **slots):
    arguments = stateful(Inputs(F32, Limits()), contract, SMALL[contract], lengths)[2]
    return arguments | {"batch": arguments["batch"].replace(**slots)}


@EACH_OP
def test_a_row_may_continue_a_long_row_before_it(contract, assert_match):
    arguments = arguments_for(
        contract, [(3, 17), (20, 9), (29, 1)], state_reads=ints(1, 2, 1), state_writes=ints(2, 1, 3)
    )
    assert_match([Call(contract, SMALL[contract], arguments, "one prompt in three rows")])


@EACH_OP
@pytest.mark.parametrize("threads", [1, 3])
def test_a_replay_follows_the_slots_and_pads_in_slot_0(contract, threads):
    torch.set_num_threads(threads)
    spec, spare, graph = SMALL[contract], ops.Spare(0, 16), CpuGraph()
    arguments = arguments_for(contract, [(5, 1)] * 4)
    static = arguments["batch"] = arguments["batch"].new_static(4, 2, spare)
    with torch.inference_mode():
        output = graph.capture(lambda: native(contract, spec)(**arguments), static)
    assert graph.torch_calls == []
    arguments["state"][[0, 3]] = torch.nan
    state = arguments["state"].clone()
    for cached, reads, writes in [((4, 0), (1, 3), (5, 3)), ((1, 5), (3, 5), (3, 2))]:
        step = Inputs(F32, Limits()).batch([(each, 1) for each in cached], 16)
        step = step.replace(state_reads=ints(*reads), state_writes=ints(*writes))
        static.copy_from(step, spare)
        graph.replay(static)
        expected = contract(spec, Limits())(**arguments | {"state": state, "batch": step.padded(4, spare)})
        error, problem = difference([output, arguments["state"][1:]], [expected, state[1:]])
        assert error <= contract.tolerance(F32), problem


@EACH_OP
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_reads": ints(1, 5)}, "slot 5 is outside the state of 5"),
        ({"state_reads": ints(1, -1)}, "slot -1 is outside"),
        ({"state_writes": ints(1, 2**31 - 1)}, "slot 2147483647 is outside"),
        ({"state_writes": ints(1, -1)}, "slot -1 is outside"),
        ({"state_writes": ints(1)}, "state_writes must have size 2"),
        ({"state_reads": ints(1, 2).long()}, "state_reads must be int32, not int64"),
        ({"state_reads": None}, "state_reads must be int32, not None"),
        ({"query_lens": [1, 4]}, "must add up to the number of tokens"),
        ({"query_lens": [4, 0]}, "has no new token"),
        ({"kv_lens": [6, 2]}, "more new tokens than kv_lens"),
    ],
)
def test_a_bad_step_leaves_the_state_as_it_was(contract, changes, message, threads):
    torch.set_num_threads(threads)
    arguments = arguments_for(contract, [(5, 1), (5, 3)], **changes)
    before = arguments["state"].clone()
    with pytest.raises(KernelError, match=message):
        native(contract, SMALL[contract])(**arguments)
    assert torch.equal(arguments["state"], before)


@EACH_OP
def test_states_may_share_their_pages(contract):
    arguments = arguments_for(contract, [(5, 1), (5, 3)])
    pages = torch.stack([arguments["state"]] * 3, 1)
    wanted = pages.clone()
    expected = native(contract, SMALL[contract])(**arguments)
    wanted[:, 1] = arguments["state"]
    assert torch.equal(native(contract, SMALL[contract])(**arguments | {"state": pages[:, 1]}), expected)
    assert torch.equal(pages, wanted)


@pytest.mark.parametrize("contract", [ops.GatedDelta, ops.SelectiveScan])
def test_time_steps_far_from_zero(contract, assert_match):
    arguments = arguments_for(contract, [(5, 1)] * 8)
    arguments["dt"][:] = torch.tensor([-1e4, -90, -20, -1e-6, 0, 20, 90, 1e4])[:, None]
    assert_match([Call(contract, SMALL[contract], arguments, "extreme steps")])


@pytest.mark.long
@pytest.mark.parametrize("model", REAL)
def test_real_sizes(model, assert_match):
    call = stateful(Inputs(BF16, Limits()), *REAL[model], [(9, 1), (0, 150), (0, 1), (30, 70)])
    assert_match([Call(*call, model)])


@pytest.mark.long
@EACH_OP
def test_no_error_builds_up_over_32k_tokens(contract, assert_match):
    assert_match([Call(contract, SMALL[contract], arguments_for(contract, [(0, 32768)]), "32k tokens")])
