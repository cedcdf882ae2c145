"""`dlpatch verify` on the simulator catches each seeded fault."""

import pytest
import torch
import torch_npu

from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.conformance.checker import Checker
from dlpatch.kernels.contracts import PagedAttention
from dlpatch.kernels.dispatch import Dispatcher
from dlpatch.vendors.ascend import vendor

from .. import faults
from .common import not_310p

pytestmark = not_310p
OP = "npu_fused_infer_attention_score"


@pytest.fixture(scope="module")
def failures(device):
    dispatcher = Dispatcher(vendor.name, vendor.kernels(), vendor.limits())
    checker = Checker(dispatcher, device.torch_device, device.synchronize)
    calls = cases(PagedAttention, torch.float16, vendor.limits())
    served = [call for call in calls if dispatcher.choose(PagedAttention, call.spec)[1] is None]
    assert not checker.check(served).failures

    def with_fault(fault):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch_npu, OP, faults.seeded(fault, getattr(torch_npu, OP)))
            return "\n".join(checker.check(served).failures)

    return with_fault


@pytest.mark.parametrize("fault", faults.REFUSED)
def test_the_simulator_refuses_it(failures, fault):
    assert faults.REFUSED[fault] in failures(fault)


@pytest.mark.parametrize("fault", faults.WRONG)
def test_its_result_is_wrong(failures, fault):
    assert faults.WRONG[fault] in failures(fault)
