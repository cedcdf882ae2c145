"""A bias that smoothing has added is applied, or the model is refused."""

from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.shared.weights.biases import add_biases
from dlpatch.errors import UnsupportedError


class Block(torch.nn.Module):
    def __init__(self, calls_norm):
        super().__init__()
        self.norm, self.calls_norm = torch.nn.RMSNorm(4), calls_norm

    def forward(self, x):
        return self.norm(x) if self.calls_norm else x * self.norm.weight


def test_a_model_that_only_reads_the_weight_is_refused():
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([Block(True), Block(False)])})
    add_biases(model, SimpleNamespace(has_bias=lambda name: name.endswith("norm")))
    right, wrong = model["layers"]
    right.norm.bias.fill_(2)
    wrong.norm.bias.fill_(2)
    for _ in range(2):
        torch.testing.assert_close(right(torch.ones(4)), torch.full((4,), 3.0))
    with pytest.raises(UnsupportedError, match=r"bias to layers\.1\.norm"):
        wrong(torch.ones(4))
