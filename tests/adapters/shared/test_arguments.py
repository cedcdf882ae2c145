"""A layer that is built with an argument which its binding does not know stops the start."""

import pytest
import torch
from torch import nn

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, bind_model, instance_of, recording_arguments
from dlpatch.errors import UnsupportedError
from tests.support.contexts import card_context


class Norm(nn.Module):
    def __init__(self, size, offset=0.0, gate=None, group=8, **extras):
        super().__init__()


class ShiftedNorm(Norm):
    def __init__(self, size):
        super().__init__(size, 1.0)


BINDINGS = [Binding(instance_of(Norm), lambda layer: None, constructors=[Constructor(Norm, "size newer")])]


def start(build):
    with recording_arguments(BINDINGS):
        model = nn.Sequential(build())
    return bind_model(model, BINDINGS, card_context(), torch.float16)


@pytest.mark.parametrize("arguments", [{}, {"offset": 0, "gate": None}, {"newer": 3}, {"sinks": None}])
def test_known_arguments_and_defaults_pass(arguments):
    assert start(lambda: Norm(4, **arguments)) == {"0": None}


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: Norm(4, offset=1.0), "`offset=1.0`"),
        (lambda: ShiftedNorm(4), "`offset=1.0`"),
        (lambda: Norm(4, gate=torch.zeros(4)), "`gate`"),
        (lambda: Norm(4, group=None), "`group`"),
        (lambda: Norm(4, sinks=True), "`sinks=True`"),
    ],
)
def test_an_unknown_argument_is_refused_by_name(build, named):
    with pytest.raises(UnsupportedError, match=rf"layer 0 \(Norm\) .* does not know: {named}\."):
        start(build)


def test_a_layer_that_was_built_unseen_is_refused():
    layer = Norm(4)
    with pytest.raises(UnsupportedError, match="did not see its constructor run"):
        start(lambda: layer)


def test_the_class_is_as_before_after_a_failed_build():
    original = Norm.__init__
    with pytest.raises(TypeError):
        start(Norm)
    assert Norm.__init__ is original


def test_an_unknown_argument_of_a_call_is_refused_unless_it_is_none():
    refuse_unknown("attention", {"sinks": None, "inplace": True}, known=["inplace"])
    with pytest.raises(UnsupportedError, match="does not know: `sinks`"):
        refuse_unknown("attention", {"sinks": torch.zeros(2)})
