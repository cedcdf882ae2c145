"""The parts of transformers' side that need only torch."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dlpatch.verify.model.checkpoint import Checkpoint
from dlpatch.verify.reference.dequantise import FORMATS, dequantise
from dlpatch.verify.reference.variations import ScaledAttention, WideProducts, round_input_to_int8
from dlpatch.verify.sketches import watch_layers
from tests.engines.harness.models import checkpoint


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_weights_that_it_stands_for(name):
    model = Checkpoint(Path(checkpoint(name)))
    plain = dequantise(model, torch.float32)
    twin = load_file(Path(checkpoint(f"{name}_dequantised"), "model.safetensors"))
    torch.testing.assert_close(plain.weights, twin, rtol=0, atol=0, check_dtype=False)
    assert (model.quantisation, len(plain.int8_layers)) == (name, 0 if name == "awq" else 14)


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


def test_each_token_is_rounded_to_int8_by_its_own_largest_value():
    (rounded,) = round_input_to_int8(None, (torch.tensor([[127.0, 0.4, 1.6], [1.27, 0.4, 0.0]]),))
    torch.testing.assert_close(rounded, torch.tensor([[127.0, 0.0, 2.0], [1.27, 0.4, 0.0]]))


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
