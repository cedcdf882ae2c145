"""What the tier's tests share."""

from dataclasses import replace

import torch

from dlpatch.kernels.conformance.checker import Checker
from dlpatch.kernels.dispatch import Dispatcher
from dlpatch.kernels.portable.tier import KERNELS
from dlpatch.vendors.cuda import vendor

LIMITS = vendor.limits()
NAMES = [kernel.name for kernel in KERNELS]


def tier(**limits):
    return Dispatcher("acme", [], replace(LIMITS, **limits), portable=KERNELS)


def assert_right(calls, **limits):
    """Checks that the tier serves every call, and agrees with the reference."""
    result = Checker(tier(**limits), torch.device("cpu"), lambda: None).check(calls)
    assert (result.failures, result.fallbacks) == ([], [])
    assert result.triton_cases == result.cases > 0


def tokens_of(call):
    batch = call.arguments.get("batch")
    return len(next(iter(call.arguments.values())) if batch is None else batch.slots)
