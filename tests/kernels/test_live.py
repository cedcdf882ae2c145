"""DLPATCH_COMPARE: comparing a running kernel with the reference, and saving the call."""

import logging

import pytest
import torch

from dlpatch.errors import DlpatchError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance import saved
from dlpatch.kernels.conformance.call import cases, difference
from dlpatch.kernels.conformance.checker import Checker
from dlpatch.kernels.conformance.live import ComparedKernel
from dlpatch.kernels.dispatch import Dispatcher, Switches
from dlpatch.kernels.limits import Limits
from tests.kernels import planted


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(ComparedKernel, "reported", False)
    monkeypatch.setattr(logging.getLogger("dlpatch"), "propagate", True)


def compared(kernel, spec, folder):
    dispatcher = Dispatcher("acme", [kernel], Limits(), Switches(compare=folder))
    return dispatcher.build(ops.CONTRACTS[kernel.name], spec)


def run_cases(kernel, folder):
    for call in cases(ops.CONTRACTS[kernel.name], torch.float16, Limits()):
        op, arguments = compared(kernel, call.spec, folder), call.to("cpu").arguments
        for name in kernel.packs:
            arguments[name] = op.prepare(*arguments[name])
        result = op.comparable(op(*arguments.values()), arguments) + [arguments[name] for name in op.caches]
        assert difference(result, call.run(kernel(call.spec, Limits()))) == (0, "")


@pytest.mark.parametrize("contract", ops.CONTRACTS.values())
def test_a_correct_kernel_is_not_reported(contract, tmp_path):
    run_cases(type("Correct", (contract,), {}), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "kernel",
    [
        planted.IgnoresStrides,
        planted.ScaleOffByTwoPercent,
        planted.WritesOneSlotLate,
        planted.ForgetsZeroPoints,
    ],
)
def test_the_saved_call_fails_again_until_the_kernel_is_fixed(kernel, tmp_path):
    run_cases(kernel, tmp_path)
    (path,) = tmp_path.iterdir()
    for kernels, fails in (([kernel], True), ([], False)):
        checker = Checker(Dispatcher("acme", kernels, Limits()), torch.device("cpu"), lambda: None)
        assert bool(checker.check([saved.load(path, "token_major")]).failures) == fails


def test_the_first_wrong_layer_is_named(tmp_path, caplog):
    op = compared(
        planted.DropsBias, ops.LinearSpec(dtype=torch.float32, in_features=4, out_features=4), tmp_path
    )

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return op(x, self.weight, self.bias)

    layers = torch.nn.Sequential(Layer(4, 4, bias=False), Layer(4, 4), Layer(4, 4))
    torch.nn.Sequential(layers)(torch.zeros(2, 4))
    (message,) = caplog.messages
    assert message.startswith("The linear kernel's output differs from the reference in 0.1 ")
    assert message.endswith(f"dlpatch verify --replay {next(tmp_path.iterdir())}")


def test_files_that_cannot_be_replayed_are_refused(tmp_path):
    path = tmp_path / "call.safetensors"
    with pytest.raises(DlpatchError, match="Cannot read"):
        saved.load(path, "nz")
    saved.save(next(cases(ops.CacheWrite, torch.float16, Limits())), "token_major", path)
    with pytest.raises(DlpatchError, match="holds token_major caches"):
        saved.load(path, "nz")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DlpatchError, match="is not a call saved by"):
        saved.load(path, "token_major")
