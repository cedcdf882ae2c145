"""Holds dlpatch's reader to the oracle."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dlpatch.checkpoints.checkpoint import Checkpoint, Loaded
from tests.engines.harness.models.quantised import arithmetic


def assert_reader_equals_oracle(folder):
    layers, others = arithmetic.read(folder)
    stored = [pair for path in Path(folder).glob("*.safetensors") for pair in load_file(path).items()]
    found = dict(Checkpoint.open(Path(folder)).gather(stored))
    for name, expected in layers.items():
        loaded = found.pop(f"{name}.weight")
        assert isinstance(loaded, Loaded), name
        weight = loaded.unpack()
        torch.testing.assert_close(
            weight.dequantised().double(), expected.weight, rtol=1e-6, atol=0, msg=name
        )
        assert weight.op.rounds_inputs == (expected.inputs is not None), name
        if isinstance(expected.inputs, tuple):
            assert weight.input_rounding == pytest.approx(expected.inputs), name
        else:
            assert not weight.input_rounding, name
        # A bias that is folded into other tensors comes with the weight, unless it is also stored.
        bias, zeros = found.pop(f"{name}.bias", weight.bias), torch.zeros(len(expected.weight))
        biases = [(zeros if x is None else x).float() for x in (bias, expected.bias)]
        torch.testing.assert_close(*biases, rtol=1e-5, atol=1e-6, msg=name)
    torch.testing.assert_close(found, others, rtol=0, atol=0)
