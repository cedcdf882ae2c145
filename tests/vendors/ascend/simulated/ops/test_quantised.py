"""What the quantised kernels promise beyond the contracts' cases."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call, difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.layouts import restore_layouts
from dlpatch.kernels.ops.experts.plain import routed_tokens
from dlpatch.kernels.ops.experts.quantised import PROJECTIONS
from dlpatch.vendors.ascend import simulator, vendor
from dlpatch.vendors.ascend.simulator.counts import AI_CPU, WAITS
from dlpatch.vendors.ascend.simulator.host_memory import is_nz

from ..common import CHIP, build, not_310p, only_310p, with_graphs
from ..legality import as_card

DTYPES = [getattr(torch, name) for name in vendor.limits().dtypes]


def linear(name, group=None, dtype=torch.float16, width=128, rows=3):
    contract, make = PROJECTIONS[name], Inputs(dtype, vendor.limits())
    arguments = {"x": make.normal(rows, width), "packed": contract.example(make, 64, width, group or width)}
    return Call(contract, contract.spec_for(dtype, width, 64, group), arguments)


def experts(name, group=None, dtype=torch.float16, **changes):
    sizes = {"experts": 6, "hidden_size": 128, "intermediate_size": 64} | changes
    spec = ops.QuantisedExpertsSpec(dtype=dtype, projection=name, group_size=group, **sizes)
    make = Inputs(dtype, vendor.limits())
    arguments = routed_tokens(make, spec, 5) | ops.QuantisedExperts.example(make, spec)
    return Call(ops.QuantisedExperts, spec, arguments)


def ready(call):
    """Returns the kernel, and its arguments on the device."""
    kernel = build(call.contract, call.spec)
    assert type(kernel) is not call.contract
    return kernel, call.to("npu").prepared(kernel)


def assert_right(result, call):
    error, fault = difference([result], call.run(call.contract(call.spec, vendor.limits())))
    assert error <= call.tolerance, fault


class DeviceOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op is not torch.ops.npu.get_npu_format.default:
            self.names.append(op.name())
        return op(*args, **kwargs or {})


#: Each layer's device ops in a decode step. docs/reference/ascend-ops.md has vllm-ascend's beside them.
LAYERS = [
    (linear, "static_w8a8_linear", None, 2),
    (linear, "w8a8_linear", None, 2),
    (linear, "w4a8_linear", 64, 2),
    (linear, "w4a16_linear", 32, 1),
    (linear, "w8a16_linear", None, 1),
    (experts, "w8a8_linear", None, 5),
    (experts, "w4a8_linear", None, 5),
    (experts, "w4a8_linear", 64, 5),
    (experts, "w4a16_linear", 32, 5),
    (experts, "w8a16_linear", None, 5),
    (experts, "static_w8a8_linear", None, 14),
]
ON_310P = [LAYERS[0], (linear, "w8a8_linear", None, 1), (experts, "w8a8_linear", None, 6)]
every_layer = pytest.mark.parametrize(
    ("layer", "name", "group", "count"), ON_310P if CHIP == "310P" else LAYERS
)


@every_layer
def test_a_step_takes_few_ops_and_neither_waits_nor_uses_the_ai_cpu(layer, name, group, count):
    kernel, arguments = ready(layer(name, group))
    kernel(*arguments)
    torch.npu.synchronize()
    totals = simulator._machines[0].counts.totals
    before = totals[AI_CPU], totals[WAITS]
    with DeviceOps() as called:
        kernel(*arguments)
    assert len(called.names) == count, called.names
    assert (totals[AI_CPU], totals[WAITS]) == before


@with_graphs
@every_layer
def test_a_replay_serves_other_tokens(layer, name, group, count):
    call = layer(name, group, **({"local": (1, 4)} if layer is experts else {}))
    kernel, arguments = ready(call)
    kernel(*arguments)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = kernel(*arguments)
    tokens = {key: value.flip(0) for key, value in call.read_only_arguments()}
    for target, values in zip(arguments, tokens.values(), strict=False):
        target.copy_(values)
    graph.replay()
    assert_right(result, replace(call, arguments=call.arguments | tokens))


@not_310p
@pytest.mark.parametrize(("name", "group"), [each[1:3] for each in LAYERS if each[0] is experts])
def test_experts_can_be_packed_a_few_at_a_time(name, group):
    call = experts(name, group)
    kernel, arguments = ready(call)
    for whole, key in zip(arguments[3:], ("gate_up", "down"), strict=True):
        for part in whole:
            part.zero_()
        for chosen in slice(0, 1), slice(1, 6):
            parts = kernel.prepare(*(each[chosen].npu() for each in call.arguments[key]))
            for target, part in zip(whole, parts, strict=True):
                target[chosen].copy_(part)
    assert_right(kernel(*arguments), call)


@not_310p
def test_int8_experts_are_cast_at_a_call_and_again_after_they_were_made_plain():
    call = experts("w8a8_linear")
    kernel, arguments = ready(call)
    for _ in range(2):
        assert not any(is_nz(packed[0]) for packed in arguments[3:])
        assert_right(kernel(*arguments), call)
        assert all(is_nz(packed[0]) for packed in arguments[3:])
        restore_layouts()


@only_310p
@pytest.mark.parametrize("cann", ["8.5", "9.1"])
@pytest.mark.parametrize("layer", [linear, experts])
def test_310p_casts_dynamic_int8_weights_only_where_cann_takes_them_so(layer, cann, monkeypatch):
    call = layer("w8a8_linear")
    with as_card("310P", cann) as card:
        monkeypatch.setattr(simulator._machines[0], "card", card)
        kernel, arguments = ready(call)
        assert_right(kernel(*arguments), call)
    assert is_nz(arguments[-1][0]) == (cann == "9.1")


@not_310p
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("group", [None, 32])
def test_w4a8_pads_inputs_that_are_no_multiple_of_64(group, dtype):
    """Eight ranks leave 96 inputs to each expert of Qwen3-30B-A3B."""
    for call in (
        experts("w4a8_linear", group, dtype, intermediate_size=96),
        linear("w4a8_linear", group, dtype, 96),
    ):
        kernel, arguments = ready(call)
        assert_right(kernel(*arguments), call)


@not_310p
@pytest.mark.parametrize("rows", [512, 513])
def test_w4a8_takes_more_rows_than_it_keeps_counts_of(rows):
    call = linear("w4a8_linear", rows=rows)
    kernel, arguments = ready(call)
    assert_right(kernel(*arguments), call)


@pytest.mark.parametrize("name", ["static_w8a8_linear", pytest.param("w4a8_linear", marks=not_310p)])
def test_scales_that_travel_as_integers_may_be_negative(name):
    call = linear(name)
    call.arguments["packed"][1][::2] *= -1
    kernel, arguments = ready(call)
    assert_right(kernel(*arguments), call)
