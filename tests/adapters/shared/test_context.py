"""A context hands an adapter the limits that it was given, and the vendor's device and kernels."""

import pytest
import torch

from dlpatch.engines.shared.context import Context
from dlpatch.errors import VendorError
from dlpatch.kernels import contracts, fallbacks
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import Limits
from tests.support.contexts import CardVendor, card_context, cpu_context

NORM = contracts.NormSpec(dtype=torch.float32, size=8, eps=1e-6)


def test_chosen_limits_take_the_place_of_the_vendors_and_reach_the_kernels():
    limits = Limits(cache_layout="head_major")
    assert card_context().limits == Limits()
    with fallbacks.diverted() as reasons:
        kernel = card_context(limits=limits).build(contracts.RmsNorm, NORM)
    assert kernel.limits is limits
    assert type(kernel) is contracts.RmsNorm and len(reasons) == 1


def test_the_vendors_kernel_is_built_once_for_a_spec():
    class Norm(contracts.RmsNorm):
        pass

    class WithNorm(CardVendor):
        def kernels(self):
            return [Norm]

    context = Context(WithNorm())
    kernel = context.build(contracts.RmsNorm, NORM)
    assert type(kernel) is Norm and context.build(contracts.RmsNorm, NORM) is kernel


def test_the_vendor_is_checked_only_when_its_device_or_a_kernel_is_needed():
    class Broken(CardVendor):
        def check(self):
            raise VendorError("The library is missing.")

    context = Context(Broken())
    assert context.limits == Limits()
    with pytest.raises(VendorError, match="library is missing"):
        context.build(contracts.RmsNorm, NORM)


@pytest.mark.parametrize(
    ("limits", "is_captured"),
    [
        (Limits(captures_graphs=True), True),
        (Limits(captures_graphs=True, max_graph_batch=1), False),
        (Limits(captures_graphs=True, max_graph_context=1), False),
        (Limits(captures_graphs=False), False),
    ],
)
def test_the_limits_decide_whether_a_decode_step_is_captured(limits, is_captured):
    batches = []

    def forward(batch, x):
        batches.append(batch)
        return x * 2

    graphs = cpu_context(limits).decode_graphs(
        forward, max_batch=8, max_blocks=1, block_size=4, spare_block=0
    )
    blocks = torch.tensor([[1], [2]], dtype=torch.int32)
    batch = Batch(query_lens=[1, 1], kv_lens=[2, 2], block_table=blocks, slots=blocks.flatten() * 4 + 1)
    assert graphs(batch, torch.tensor([1.0, 2.0])).tolist() == [2.0, 4.0]
    assert batches[0].static == is_captured
