"""A loader that changes a quantised weight in place."""

from pathlib import Path

import pytest
import torch

from dlpatch.checkpoints.checkpoint import Checkpoint, Loaded
from dlpatch.engines.shared.quantised.lazy import LazyWeight
from dlpatch.engines.shared.quantised.sources import Source
from dlpatch.errors import UnsupportedError
from tests.engines.harness.models import checkpoint

LAYER = "model.layers.0.self_attn.q_proj"


def lazy_weight(layer=LAYER):
    opened = Checkpoint.open(Path(checkpoint("awq")))
    found = opened.layers[f"{layer}.weight"]
    tensors = {role: opened.files.read(f"{layer}.{role}") for role in found.stored.taken}
    return LazyWeight.of(Source(Loaded(found, tensors)), torch.float32)


def move_pairs_apart(weight):
    heads = weight.unflatten(0, (4, -1))
    heads[:, 32:] = heads[:, 32:].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def test_rows_move_as_those_of_a_tensor_do_and_stay_quantised():
    weight = lazy_weight()
    copy, before, expected = weight.clone(), weight.dequantised(), weight.dequantised()
    move_pairs_apart(weight)
    move_pairs_apart(expected)
    assert not torch.equal(expected, before)
    assert weight.blocks() and torch.equal(weight.dequantised(), expected)
    assert torch.equal(copy.dequantised(), before) and torch.equal(lazy_weight().dequantised(), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.__setitem__(0, 0.0),
        lambda weight: weight.__setitem__(0, lazy_weight(LAYER.replace("q_proj", "o_proj"))[0]),
        lambda weight: weight.__setitem__((slice(2), slice(8)), weight[2:4, :8]),
        lambda weight: weight.__setitem__(0, weight[:, 0]),
    ],
)
def test_another_change_is_refused_and_not_lost(change):
    with pytest.raises(UnsupportedError, match=f"{LAYER}.*changes at load"):
        change(lazy_weight())
