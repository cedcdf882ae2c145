"""Quantised weights through a loader for float ones, against the oracle."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.engines.shared.quantised.load import QuantisedLoad, packing_of
from dlpatch.engines.shared.quantised.matrix import hold_place
from dlpatch.engines.shared.weights.reads import Reads
from dlpatch.errors import CheckpointError, UnsupportedError
from dlpatch.kernels.contracts import ExpertsSpec, QuantisedExperts
from tests.engines.harness.models import checkpoint, custom_checkpoint, quantised
from tests.engines.harness.models.quantised import QUANTISED, arithmetic
from tests.engines.harness.models.quantised.schemes import Scheme
from tests.support.contexts import card_context, cpu_context

ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"


class Rig:
    """Layers whose loader copies what it is given to the place that it is told."""

    def __init__(self, folder, context=None):
        self.load = QuantisedLoad(Checkpoint.open(Path(folder)), context or cpu_context(), torch.float32, 1)
        files = self.load.checkpoint.files
        self.raw = {name: files.read(name) for name in files.headers}
        self.tensors = dict(self.load.stream(self.raw.items()))
        self.oracle, self.floats = arithmetic.read(folder)

    def parameter(self, *shape):
        parameter = torch.nn.Parameter(torch.empty(shape), requires_grad=False)
        parameter.weight_loader = lambda param, weight, place=...: param.data[place].copy_(weight)
        hold_place(parameter)
        return parameter

    def linear(self, *parts):
        """Loads these weights one below another."""
        layer, weight = torch.nn.Module(), self.parameter(sum(map(len, parts)), parts[0].shape[1])
        layer.weight, row = weight, 0
        self.load.expect_linear("layer", layer, weight)
        for part in parts:
            weight.weight_loader(weight, part, slice(row, row := row + len(part)))
        self.load.finish()
        return layer

    def product(self, module, x):
        """The oracle's, without a bias that the float model would hold itself."""
        if module not in self.oracle:
            return x @ self.floats[f"{module}.weight"].float().T
        return self.oracle[module](x) - self.tensors.get(f"{module}.bias", torch.zeros(1)).float()


def inputs(width, tokens=5):
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected, share=1e-4):
    assert (actual - expected).abs().max() < share * expected.abs().max()


@pytest.mark.parametrize("name", ["modelslim_mixed", "gptq_desc_act"])
@pytest.mark.parametrize("join", [list, lambda parts: [torch.cat(parts).contiguous()]])
def test_a_fused_layer_takes_parts_that_differ(name, join):
    rig, modules = Rig(checkpoint(name)), [f"model.layers.1.self_attn.{part}_proj" for part in "qkv"]
    layer = rig.linear(*join([rig.tensors[f"{module}.weight"] for module in modules]))
    x = inputs(rig.oracle[modules[0]].weight.shape[1])
    assert_close(packing_of(layer).project(x), torch.cat([rig.product(it, x) for it in modules], -1), 1e-3)
    assert layer.weight.numel() == 0


@pytest.mark.parametrize("order", ["qkv", "kqv"])
@pytest.mark.parametrize("join", [list, lambda parts: [torch.cat(parts)]])
def test_a_float_part_beside_quantised_ones_keeps_only_its_own_rows(order, join):
    rig, modules = Rig(checkpoint("modelslim_mixed")), [f"{ATTENTION}.{part}_proj" for part in order]
    reads = Reads()
    parts = [reads.follow(it, rig.tensors[f"{it}.weight"]).clone() for it in modules]
    packing, x = packing_of(rig.linear(*join(parts))), inputs(256)
    assert reads.used == set(modules)
    assert_close(packing.project(x), torch.cat([rig.product(it, x) for it in modules], -1), 1e-3)
    floats = [part for part in packing.parameters() if part.dim() == 2 and part.shape[1] == 256]
    assert sum(part.numel() for part in floats if part.is_floating_point()) == 128 * 256


@pytest.mark.parametrize("name", ["modelslim_static", "gptq_desc_act", "compressed_tensors_actorder", "awq"])
def test_the_shares_of_ranks_that_split_the_inputs_add_up(name):
    rig, module = Rig(checkpoint(name)), f"{ATTENTION}.o_proj"
    x = inputs(rig.oracle[module].weight.shape[1])
    shares = zip(rig.tensors[f"{module}.weight"].chunk(2, 1), x.chunk(2, 1), strict=True)
    assert_close(sum(packing_of(rig.linear(it)).project(own) for it, own in shares), rig.product(module, x))


def test_a_bias_that_only_quant_bias_holds_is_added_once():
    config, weights, files, *others = QUANTISED["modelslim_static"]()
    module, x = f"{ATTENTION}.o_proj", inputs(512)
    del weights[f"{module}.bias"]
    rig = Rig(custom_checkpoint("no bias", config, weights, files, *others))
    shares = zip(rig.tensors[f"{module}.weight"].chunk(2, 1), x.chunk(2, 1), strict=True)
    assert rig.oracle[module].bias.abs().max() > 0.05
    assert_close(sum(packing_of(rig.linear(it)).project(own) for it, own in shares), rig.oracle[module](x))


def test_ranks_that_would_split_a_group_are_refused():
    rig = Rig(checkpoint("awq"))
    with pytest.raises(UnsupportedError, match=rf"{ATTENTION}.o_proj in \S+safetensors has groups of 128"):
        rig.linear(rig.tensors[f"{ATTENTION}.o_proj.weight"][:, 64:128])


def test_a_loader_may_reorder_rows_or_compute_with_the_values():
    rig, x = Rig(checkpoint("awq")), inputs(256)
    weight, exact = (
        rig.tensors[f"{ATTENTION}.q_proj.weight"],
        rig.oracle[f"{ATTENTION}.q_proj"].weight.float(),
    )

    def pairs_apart(matrix):
        return matrix.view(4, 32, 2, -1).transpose(1, 2).reshape(matrix.shape)

    assert_close(packing_of(rig.linear(pairs_apart(weight))).project(x), x @ pairs_apart(exact).T)
    for change in (lambda matrix: matrix * 2, torch.t):
        layer = rig.linear(change(weight))
        assert packing_of(layer) is None and torch.equal(layer.weight, change(exact))


@pytest.mark.parametrize(("one_by_one", "local"), [(False, None), (False, (2, 5)), (True, (2, 5))])
def test_experts_with_inputs_in_an_order_of_their_own(one_by_one, local):
    plan = {".*": Scheme(4, 32, symmetric=False, reordered=True)}
    recipe = replace(QUANTISED["gptq_desc_act"], model=quantised.qwen3_moe, plan=plan)
    rig, layer = Rig(custom_checkpoint("reordered experts", *recipe())), torch.nn.Module()
    spec = ExpertsSpec(dtype=torch.float32, experts=8, hidden_size=256, intermediate_size=256, local=local)
    gate_up, down = rig.parameter(len(spec.held), 512, 256), rig.parameter(len(spec.held), 256, 256)
    rig.load.expect_experts("experts", layer, (gate_up, down), spec, one_by_one)
    x, ids = inputs(256), torch.tensor([[2, 7], [4, 3], [0, 1], [3, 2], [4, 6]], dtype=torch.int32)
    weights, expected = inputs(2).sigmoid(), torch.zeros(5, 256)
    for index, expert in enumerate(spec.held):
        gate, up, out = (f"{EXPERTS}.{expert}.{part}_proj" for part in ("gate", "up", "down"))
        gate_up.weight_loader(gate_up, rig.tensors[f"{gate}.weight"], (index, slice(256)))
        gate_up.weight_loader(gate_up, rig.tensors[f"{up}.weight"], (index, slice(256, None)))
        down.weight_loader(down, rig.tensors[f"{out}.weight"], index)
        inner = torch.nn.functional.silu(rig.product(gate, x)) * rig.product(up, x)
        expected += (weights * (ids == expert)).sum(1, keepdim=True) * rig.product(out, inner)
    packing = packing_of(layer)
    assert_close(packing.kernel(x, weights, ids, packing.gate_up, packing.down), expected)
    assert isinstance(packing.down, tuple) != one_by_one
    assert one_by_one or any(name == QuantisedExperts.name for name, _ in rig.load._context.dispatcher._built)


def test_fp8_is_widened_where_no_kernel_reads_it_and_the_memory_is_counted_first(caplog):
    context = card_context()
    context.device.type = "cpu"
    with caplog.at_level(logging.WARNING, "dlpatch"):
        rig = Rig(checkpoint("fp8"), context)
    layer = rig.linear(rig.tensors[f"{ATTENTION}.q_proj.weight"][64:])
    assert packing_of(layer) is None
    assert torch.equal(layer.weight, rig.oracle[f"{ATTENTION}.q_proj"].weight[64:].float())
    assert "widened to float32 at load: 4.5 MiB instead of 1.1 MiB" in caplog.text
    with pytest.raises(UnsupportedError, match=r"4\.5 MiB for each of 1 ranks, and this device has 2\.0 MiB"):
        Rig(checkpoint("fp8"), card_context(2 << 20))


def test_an_update_keeps_the_packed_memory_and_a_part_of_a_layer_changes_nothing():
    rig, module, x = Rig(checkpoint("awq")), f"{ATTENTION}.q_proj", inputs(256)
    layer = rig.linear(rig.tensors[f"{module}.weight"])
    layer.load_weights = lambda weights: [layer.weight.weight_loader(layer.weight, it) for _, it in weights]
    rig.load.serve_updates(layer)
    addresses = [part.data_ptr() for part in layer.parameters()]
    doubled = {
        role: rig.raw[f"{module}.{role}"] * (1 + (role == "scales"))
        for role in ("scales", "qweight", "qzeros")
    }
    layer.load_weights([(f"{module}.scales", doubled["scales"])])
    with pytest.raises(CheckpointError, match=f"only some of the tensors of {module}"):
        rig.load.end_update()
    assert_close(packing_of(layer).project(x), rig.product(module, x))
    for role, value in doubled.items():
        layer.load_weights([(f"{module}.{role}", value)])
        # The sender reuses its buffer.
        value.zero_()
    rig.load.end_update()
    assert_close(packing_of(layer).project(x), 2 * rig.product(module, x))
    assert addresses == [part.data_ptr() for part in layer.parameters()]
