"""What the kernels other than attention's promise beyond their numbers."""

import pytest
import torch
import torch_npu

from dlpatch.errors import SimulatorError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.layouts import restore_layouts
from dlpatch.vendors.ascend import simulator, vendor
from dlpatch.vendors.ascend.simulator.counts import AI_CPU, WAITS
from dlpatch.vendors.ascend.simulator.host_memory import is_nz

from ..common import build, half, not_310p, only_310p
from ..legality import as_card


def count(name):
    torch.npu.synchronize()
    return simulator._machines[0].counts.totals[name]


@pytest.mark.parametrize("contract", [ops.TopKTopP, ops.Draw])
def test_sampling_neither_waits_nor_uses_the_ai_cpu(contract):
    calls = [call.to("npu") for call in cases(contract, torch.float16, vendor.limits())]
    totals = simulator._machines[0].counts.totals
    before = totals[AI_CPU], totals[WAITS]
    for call in calls:
        build(contract, call.spec)(*call.arguments.values())
    assert (totals[AI_CPU], totals[WAITS]) == before


def test_the_draw_has_the_random_words_of_the_reference():
    spec = ops.SamplingSpec(dtype=torch.float16, vocabulary=262144)
    seeds, positions = (
        torch.tensor([0, -1, 2**63 - 1, -(2**63), 2**31]),
        torch.tensor([0, 1, 2**31, 7, 131071]),
    )
    words = build(ops.Draw, spec).random_words(seeds.npu(), positions.npu(), 1280).cpu()
    expected = ops.Draw(spec, vendor.limits()).random_words(seeds, positions, 1280).float()
    torch.testing.assert_close(words, expected, rtol=2**-23, atol=0)


@pytest.mark.parametrize("heads", [8, 128])
def test_rotary_widens_a_steps_angles_once_and_never_keeps_those_of_another(heads):
    spec = ops.RotarySpec(dtype=torch.float16, head_dim=128, rotary_dim=128)
    rotary, query = build(ops.Rotary, spec), half(3, heads, 128, device="cpu")
    for _ in range(2):
        angles = half(3, 128).chunk(2, -1)
        expected, _ = ops.Rotary(spec, vendor.limits())(query, query, *(x.cpu() for x in angles))
        for _ in range(2):
            rotated, _ = rotary(query.npu(), query[:, :64].npu(), *angles)
            torch.testing.assert_close(rotated.cpu(), expected)
    assert rotary._rotate._angles.cache_info().misses == 2


@only_310p
def test_routing_on_310p_takes_a_long_prompt_in_parts(monkeypatch):
    spec = ops.RoutingSpec(dtype=torch.float16, experts=64, top_k=4, renormalize=True)
    logits = torch.rand(2500, 64).argsort().half() / 16
    with as_card("310P", "9.1") as card:
        monkeypatch.setattr(simulator._machines[0], "card", card)
        before = count("npu_moe_gating_top_k_softmax")
        weights, ids = build(ops.MoeRouting, spec)(logits.npu())
        assert count("npu_moe_gating_top_k_softmax") == before + 3
    expected = ops.MoeRouting(spec, vendor.limits())(logits)
    torch.testing.assert_close((weights.cpu(), ids.cpu()), expected, atol=1e-3, rtol=0)


@not_310p
def test_int8_weights_are_cast_once_and_again_after_they_were_made_plain():
    product = build(ops.W8A8Linear, ops.LinearSpec(dtype=torch.float16, in_features=64, out_features=32))
    before, x = count("npu_format_cast"), half(2, 64)
    packed = product.prepare(torch.randint(-99, 99, (32, 64), dtype=torch.int8).npu(), half(32).float() / 99)
    first = product(x, packed).cpu()
    assert torch_npu.get_npu_format(packed[0]) == 29 and count("npu_format_cast") == before + 1
    restore_layouts()
    assert not is_nz(packed[0])
    assert torch.equal(product(x, packed).cpu(), first) and is_nz(packed[0])


@only_310p
def test_experts_are_cast_once_and_can_be_loaded_again_one_by_one():
    def load(parameter, values, expert):
        parameter.data[expert].copy_(values)

    call = next(cases(ops.Experts, torch.float16, vendor.limits()))
    *inputs, gate_up, down = call.to("npu").arguments.values()
    down = torch.nn.Parameter(down, requires_grad=False)
    down.weight_loader = load
    experts, before = build(ops.Experts, call.spec), count("npu_format_cast")
    with torch.inference_mode():
        first = [experts(*inputs, gate_up, down).cpu() for _ in range(2)][-1]
    assert count("npu_format_cast") == before + 2
    with pytest.raises(SimulatorError, match="a part of a tensor in NZ"):
        load(down, call.arguments["down"][0], 0)
    with pytest.raises(SimulatorError, match="the bytes of a tensor in NZ"):
        torch.empty(0, dtype=torch.uint8, device="npu").set_(down.untyped_storage())
    for expert, values in enumerate(call.arguments["down"]):
        down.weight_loader(down, -values, expert)
    assert torch.equal(experts(*inputs, gate_up, down).cpu(), -first) and is_nz(down)
