import pytest
import torch

from dlpatch.errors import DlpatchError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.dispatch import Dispatcher, Switches
from dlpatch.kernels.limits import Limits


class EvenNorm(ops.RmsNorm):
    @classmethod
    def unsupported(cls, spec):
        return f"size {spec.size} is odd" if spec.size % 2 else None


def build(contract, size):
    dispatcher = Dispatcher("acme", [EvenNorm], Limits(), Switches.from_environment())
    with fallbacks.diverted() as reasons:
        return type(dispatcher.build(contract, ops.NormSpec(dtype=torch.float32, size=size, eps=0))), reasons


def test_the_kernel_serves_what_it_supports_with_nothing_around_it():
    assert build(ops.RmsNorm, 8) == (EvenNorm, [])


def test_every_fallback_has_its_reason():
    assert build(ops.RmsNorm, 7) == (ops.RmsNorm, ["size 7 is odd"])
    assert build(ops.AddRmsNorm, 8) == (ops.AddRmsNorm, ["vendor acme has no kernel for it"])


@pytest.mark.parametrize("value", [" Linear, RMS_norm ,", "ALL"])
def test_named_ops_go_back_to_the_reference(monkeypatch, value):
    monkeypatch.setenv("DLPATCH_REFERENCE", value)
    assert build(ops.RmsNorm, 8) == (ops.RmsNorm, ["DLPATCH_REFERENCE names it"])


def test_a_misspelt_op_is_an_error(monkeypatch):
    monkeypatch.setenv("DLPATCH_REFERENCE", "rmsnorm")
    with pytest.raises(DlpatchError, match="did you mean rms_norm"):
        Switches.from_environment()


def test_a_kernel_that_is_not_a_contract_is_an_error():
    with pytest.raises(DlpatchError, match="not a subclass of a contract"):
        Dispatcher("acme", [print], Limits())


class SmallNorm(ops.RmsNorm):
    @classmethod
    def unsupported(cls, spec):
        return "it is too wide" if spec.size > 8 else None


@pytest.mark.parametrize(
    ("own", "size", "chosen", "reasons"),
    [
        ([EvenNorm], 8, EvenNorm, []),
        ([EvenNorm], 7, SmallNorm, ["size 7 is odd, so it runs the Triton kernel"]),
        ([EvenNorm], 9, ops.RmsNorm, ["size 9 is odd; it is too wide"]),
        ([], 8, SmallNorm, []),
    ],
)
def test_the_triton_tier_stands_between_the_vendors_kernels_and_the_reference(own, size, chosen, reasons):
    dispatcher = Dispatcher("acme", own, Limits(), portable=[SmallNorm])
    with fallbacks.diverted() as recorded:
        op = dispatcher.build(ops.RmsNorm, ops.NormSpec(dtype=torch.float32, size=size, eps=0))
    assert (type(op), recorded) == (chosen, reasons)
