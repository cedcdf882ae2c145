"""The reference against slow, literal float64 formulas, on the cases that kernels are held to."""

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels import state
from dlpatch.kernels.conformance.call import cases, difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from tests.kernels.formulas import FORMULAS


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


@pytest.mark.parametrize("name", ops.CONTRACTS)
def test_reference_equals_the_formula(name):
    contract = ops.CONTRACTS[name]
    calls = list(cases(contract, torch.float32, Limits()))
    assert len(calls) >= 3
    for call in calls:
        expected = FORMULAS[name](call.spec, *map(widened, call.arguments.values()))
        expected = [x.float() if x.is_floating_point() else x for x in expected]
        error, problem = difference(call.run(contract(call.spec, Limits())), expected)
        assert error <= call.tolerance, (call.label, call.spec, problem)


@pytest.mark.parametrize(
    ("layout", "offset"),
    [
        ("token_major", lambda token, head, dim: (token * 2 + head) * 32 + dim),
        ("head_major", lambda token, head, dim: (head * 4 + token) * 32 + dim),
        ("nz", lambda token, head, dim: ((head * 32 + dim) // 16 * 4 + token) * 16 + dim % 16),
    ],
)
def test_a_value_lies_where_the_layout_says(layout, offset):
    stored, values = torch.zeros(3, 4, 2, 32), torch.randn(1, 2, 32)
    state.write(stored, values, torch.tensor([2 * 4 + 3], dtype=torch.int32), layout)
    assert stored[2].flatten()[offset(3, 1, 21)] == values[0, 1, 21]
    assert torch.equal(state.read(stored, torch.tensor([[2]]), torch.tensor([[3]]), layout)[0], values)


def test_attention_never_reads_what_a_query_may_not_see():
    make = Inputs(torch.float32, Limits())
    batch = make.batch([(40, 1), (2, 1), (40, 5)], 4)
    spec = ops.AttentionSpec(
        dtype=torch.float32, heads=2, kv_heads=2, head_dim=8, scale=0.3, sliding_window=8
    )
    query, key, value = make.fused(7, (2, 2, 2), 8)
    caches = [make.cache(batch, 4, 2, 8) for _ in range(2)]
    attend = ops.PagedAttention(spec, Limits())
    expected = attend(query, key, value, *caches, batch)

    for stored in caches:
        stored[stored == 100] = torch.nan
    batch.block_table[batch.block_table == 0] = 10**6
    batch.block_table[[0, 2], :8] = -1
    assert torch.equal(attend(query, key, value, *caches, batch), expected)
