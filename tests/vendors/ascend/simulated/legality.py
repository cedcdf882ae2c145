"""Runs the kernels on meta tensors as on any card, and asks CANN's rules about each call."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dlpatch.kernels import fallbacks
from dlpatch.vendors.ascend import installation, vendor
from dlpatch.vendors.ascend.simulator import rules, settings

CARDS = [(chip, cann) for chip in settings.SOC_NAMES for cann in settings.CANN_VERSIONS]
#: For a test that takes `chip` and `cann`. It is the same on every simulated chip, so it runs on one.
every_card = pytest.mark.parametrize(
    ("chip", "cann"), CARDS if settings.from_environment().chip == "A2" else [], ids=str
)


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


class Judge(TorchDispatchMode):
    """Fails at a call that the card refuses. `calls` lists the names of the others, views apart."""

    def __init__(self, card, results):
        super().__init__()
        self.card = card
        self.results = results
        self.added = {}
        self.calls = []
        self.fallbacks = []

    @property
    def dtypes(self):
        return [getattr(torch, name) for name in vendor.limits().dtypes]

    def build(self, contract, spec):
        """Returns the kernel, or None if the layer gets the reference."""
        kernels = [kernel for kernel in vendor.kernels() if issubclass(kernel, contract)]
        return next((k(spec, vendor.limits()) for k in kernels if k.unsupported(spec) is None), None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op._schema.name.removeprefix("npu::").replace("::", ".")
        arguments = rules.named_arguments(op, args, kwargs or {})
        reason = rules.refusal(name, arguments | self.added, self.card)
        assert reason is None, reason
        if not op.is_view:
            self.calls.append(name)
        return self.results[name](**arguments) if name in self.results else op(*args, **kwargs or {})


@contextmanager
def as_card(chip, cann):
    """Makes the kernels see that card."""

    def forget():
        installation.cann.cache_clear()
        installation.chip.cache_clear()

    try:
        with mock.patch.dict(os.environ, {settings.CHIP_VARIABLE: chip, settings.CANN_VARIABLE: cann}):
            forget()
            yield rules.Card(chip, settings.from_environment().cann_release)
    finally:
        forget()


@contextmanager
def on_card(chip, cann, **results):
    """Yields the `Judge` of that card.

    `results` has a function of the named arguments for each op whose meta kernel torch_npu lacks.
    """
    with as_card(chip, cann) as card:
        judge = Judge(card, results)
        with (
            mock.patch.object(fallbacks, "record", lambda op, why, *_, **__: judge.fallbacks.append(why)),
            judge,
        ):
            yield judge
