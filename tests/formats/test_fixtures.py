"""The tiny quantised checkpoints and their oracle share no code, and agree."""

import pytest
import torch

from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.quantised import QUANTISED, arithmetic

pytestmark = pytest.mark.long


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", QUANTISED)
def test_the_oracle_finds_the_weights_that_were_written(name, dtype):
    recipe = QUANTISED[name]
    layers, _ = arithmetic.read(checkpoint(f"{name}:{dtype}"))
    _, written = recipe.dequantised(dtype)
    _, original = recipe.model()
    assert {recipe.scheme_of(layer) for layer in layers} == set(recipe.schemes)
    for layer, found in layers.items():
        scheme = recipe.scheme_of(layer)
        weight, before = (torch.tensor(x[f"{layer}.weight"]).double() for x in (written, original))
        torch.testing.assert_close(found.weight, weight, rtol=1e-6, atol=0)
        assert (weight - before).norm() < (0.2 if scheme.bits == 4 else 0.04) * before.norm()
        assert (found.inputs is not None) == scheme.rounds_inputs
        if f"{layer}.bias" in written:
            bias = torch.tensor(written[f"{layer}.bias"]).double()
            torch.testing.assert_close(found.bias, bias, rtol=1e-2, atol=1e-3)
