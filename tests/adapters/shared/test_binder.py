"""The binder accounts for every layer: it is bound, needs no kernel, or is recorded as a fallback."""

import logging

import pytest
import torch
from torch import nn

from dlpatch.engines.shared.layers.binder import Binding, PlainTorch, bind_model, instance_of, needs_no_kernel
from dlpatch.errors import UnsupportedError
from dlpatch.kernels import fallbacks
from tests.support.contexts import card_context


class Block(nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


@pytest.fixture(autouse=True)
def _no_earlier_fallbacks(monkeypatch):
    monkeypatch.setattr(fallbacks, "_recorded", {})


def bind(model, *bindings):
    return bind_model(model, bindings, card_context(), torch.float16)


def test_every_layer_has_an_outcome_and_every_fallback_is_recorded(caplog):
    model = Block(
        embed=nn.Embedding(4, 2),
        block=Block(up=nn.Linear(2, 2), norm=nn.LayerNorm(2), act=nn.Tanh(), flatten=nn.Flatten()),
    )
    has_bias = PlainTorch("rms_norm", "the norm has a bias")
    with caplog.at_level(logging.INFO, "dlpatch"):
        outcomes = bind(
            model,
            Binding(instance_of(nn.Linear), lambda layer: None),
            Binding(instance_of(nn.LayerNorm), lambda layer: has_bias),
            needs_no_kernel(nn.Flatten),
        )
    assert outcomes == {
        "embed": None,
        "block.up": None,
        "block.norm": has_bias,
        "block.act": PlainTorch(fallbacks.LAYER, "Tanh has no op"),
        "block.flatten": None,
    }
    assert fallbacks.recorded() == [
        ("rms_norm", "the norm has a bias, so it runs the engine's own code"),
        (fallbacks.LAYER, "Tanh has no op, so it runs the engine's own code"),
    ]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_the_first_row_that_matches_gets_the_layer_with_its_place_and_context():
    model, context, layers = Block(block=Block(up=nn.Linear(2, 2))), card_context(), []
    rows = [Binding(instance_of(nn.Linear), layers.append), Binding(instance_of(nn.Linear), pytest.fail)]
    bind_model(model, rows, context, torch.float16)
    (layer,) = layers
    assert (layer.module, layer.name, layer.parent) == (model.block.up, "block.up", model.block)
    assert (layer.context, layer.dtype) == (context, torch.float16)


def test_a_shared_module_is_bound_once():
    shared, layers = nn.Linear(2, 2), []
    bind(
        Block(first=Block(up=shared), second=Block(up=shared)), Binding(instance_of(nn.Linear), layers.append)
    )
    assert [layer.name for layer in layers] == ["first.up"]


def test_a_container_with_weights_of_its_own_is_a_fallback():
    model = Block(block=Block(scale=nn.Parameter(torch.ones(2)), embed=nn.Embedding(4, 2)))
    assert bind(model) == {"block": PlainTorch(fallbacks.LAYER, "Block has no op"), "block.embed": None}


@pytest.mark.parametrize(("covers", "expected"), [(True, []), (False, ["0"])])
def test_a_row_may_cover_the_children_that_match_no_row(covers, expected):
    layers = []
    outcomes = bind(
        nn.Sequential(nn.Tanh(), nn.Linear(2, 2)),
        Binding(instance_of(nn.Sequential), lambda layer: None, covers_children=covers),
        Binding(instance_of(nn.Linear), layers.append),
    )
    assert [name for name, outcome in outcomes.items() if outcome] == expected
    assert [layer.name for layer in layers] == ["1"]


def test_a_refusal_ends_the_binding():
    def refuse(layer):
        raise UnsupportedError(f"No op runs {layer.name}.")

    with pytest.raises(UnsupportedError, match="No op runs up"):
        bind(Block(up=nn.Linear(2, 2)), Binding(instance_of(nn.Linear), refuse))
