"""A mask for a tree of drafts is obeyed, left to the reference or refused. It is never ignored."""

import pytest
import torch

from dlpatch.errors import DlpatchError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from tests.kernels.planted import RerunGraph


class Aware(ops.PagedAttention):
    obeys_tree_mask = True

    def __call__(self, *arguments):
        return "the kernel ran"


class Unaware(Aware):
    def __call__(self, *arguments):
        return "the kernel ran"


def test_a_kernel_gets_a_mask_only_if_it_says_that_it_obeys_it():
    plain, *_, tree = cases(ops.PagedAttention, torch.float32, Limits())
    aware, unaware, reference = (kind(tree.spec, Limits()) for kind in (Aware, Unaware, ops.PagedAttention))
    assert aware(*tree.arguments.values()) == unaware(*plain.arguments.values()) == "the kernel ran"
    with fallbacks.diverted() as reasons:
        assert torch.equal(unaware(**tree.arguments), reference(**tree.arguments))
    assert reasons == ["its kernel takes no tree of drafts"]


@pytest.mark.parametrize("name", ["sparse_latent_attention", "cross_attention", "gated_delta"])
def test_an_op_without_trees_refuses_a_mask(name):
    call = next(cases(ops.CONTRACTS[name], torch.float32, Limits()))
    batch = call.arguments["batch"]
    batch.tree_mask = torch.zeros(len(batch.slots), 2, dtype=torch.bool)
    with pytest.raises(DlpatchError, match=f"{name} cannot take drafts that form a tree"):
        call.run(call.contract(call.spec, Limits()))


def test_a_graph_gets_each_steps_mask_and_its_padding_hides_nothing():
    seen = []

    def forward(batch, x):
        seen.append(batch.tree_mask.tolist())
        return x

    graphs = DecodeGraphs(forward, RerunGraph, max_batch=4, max_blocks=2, block_size=4, spare_block=0)
    make = Inputs(torch.float32, Limits())
    for rows in (4, 4, 3):
        mask = torch.tensor([[False, True, rows == 3]] * rows)
        graphs(make.batch([(5, 1)] * rows, 4).replace(tree_mask=mask), torch.zeros(rows))
    assert seen[-1] == [[False, True, True]] * 3 + [[False] * 3]
