"""The parts of transformers' side that need only torch."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.kernels.contracts import StaticW8A8Linear, W8A8Linear
from dlpatch.verify.model.obtain import obtain
from dlpatch.verify.reference.rounding import Inputs, Rounding
from dlpatch.verify.reference.variations import ScaledAttention, WideProducts
from dlpatch.verify.reference.weights import count_weights, dequantise
from dlpatch.verify.sketches import watch_layers
from tests.engines.harness.models import checkpoint


@pytest.mark.parametrize(("name", "rounds"), [("awq", False), ("compressed_tensors_moe", True)])
def test_a_checkpoint_gives_the_weights_that_it_stands_for(name, rounds):
    folder = Path(checkpoint(name))
    plain = dequantise(Checkpoint.open(folder), torch.float32)
    twin = load_file(Path(checkpoint(f"{name}_dequantised"), "model.safetensors"))
    torch.testing.assert_close(plain.weights, twin, rtol=0, atol=0, check_dtype=False)
    assert bool(plain.inputs) == rounds and not any("kv_b_proj" in layer for layer in plain.inputs)
    assert count_weights(folder) == sum(x.numel() * (1 + (".experts." in key)) for key, x in twin.items())


@pytest.mark.parametrize("name", ["modelslim_old", "modelslim_deepseek", "gptq_desc_act"])
def test_the_reader_takes_a_cut_checkpoint(name, tmp_path):
    whole = Checkpoint.open(Path(checkpoint(name)))
    cut = Checkpoint.open(obtain(checkpoint(name), 1, tmp_path)[0].folder)
    assert set(cut.layers) == {layer for layer in whole.layers if ".layers.0." in layer}


def test_only_attention_is_scaled_and_only_at_the_chosen_positions():
    scores, factors = torch.randn(1, 2, 3, 3), torch.tensor([1.0, 1.0, 2.0])
    with ScaledAttention(factors):
        attention, router = torch.nn.functional.softmax(scores, dim=-1), scores[0].softmax(-1)
    torch.testing.assert_close(attention, (scores * factors[:, None]).softmax(-1))
    torch.testing.assert_close(router, scores[0].softmax(-1))


def test_products_are_summed_in_a_wider_type():
    x = torch.tensor([[1e8, 1.0, -1e8]])
    with WideProducts():
        results = [torch.nn.functional.linear(x, weight=torch.ones(1, 3)), x @ torch.ones(3, 1)]
    assert [(result.item(), result.dtype) for result in results] == [(1.0, torch.float32)] * 2


def test_fixed_steps_always_cut_the_inputs_and_rounding_can_be_switched_on():
    rounding, layers = Rounding(), {"dynamic": torch.nn.Identity(), "static": torch.nn.Identity()}
    dynamic, static = Inputs(W8A8Linear, ()), Inputs(StaticW8A8Linear, (0.5, 27.0))
    assert rounding.add_to_layers(layers, {"dynamic": dynamic, "static": static, "gone": static}) == ["gone"]
    x = torch.tensor([127.0, 0.375, 1.625])
    assert [layer(x).tolist() for layer in layers.values()] == [x.tolist(), [50, 0.375, 1.625]]
    rounding.is_on = True
    assert [layer(x).tolist() for layer in layers.values()] == [[127, 0, 2], [50, 0.5, 1.5]]


def test_a_layer_is_sketched_with_and_without_its_residual_and_experts_are_no_layers():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Identity()])

        def forward(self, x):
            return self.experts[0](x), 2 * x

    model, seen = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([Layer(), Layer()])}), []
    watch_layers(model, 2, lambda *record: seen.append(record))
    model["layers"][1](torch.randn(1, 5, 300))
    ((stack, index, sketch),) = seen
    assert (stack, index, sketch.shape) == ("layers", 1, (5, 2, 64))
    assert sketch[:, 1] == pytest.approx(3 * sketch[:, 0], rel=1e-4, abs=1e-4)
