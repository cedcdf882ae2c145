"""The references of the recurrent ops over long prompts, in pieces, and on a slot's bad past."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import difference
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from tests.kernels.formulas import FORMULAS
from tests.kernels.test_reference import widened

F32 = torch.float32
DELTA = ops.GatedDeltaSpec(dtype=F32, key_heads=1, value_heads=2, key_dim=16, value_dim=8)
SPECS = {
    "conv": (ops.CausalConv1d, ops.ConvSpec(dtype=F32, channels=24, width=4)),
    "delta": (ops.GatedDelta, DELTA),
    "delta by channel": (ops.GatedDelta, replace(DELTA, decay_by_channel=True)),
    "scan": (ops.SelectiveScan, ops.ScanSpec(dtype=F32, heads=2, head_dim=8, groups=1, state_size=16)),
}
BY_TOKEN = {"x", "query", "key", "value", "dt", "beta", "b", "c"}
each_op = pytest.mark.parametrize(("contract", "spec"), SPECS.values(), ids=SPECS)


def step(cached, new):
    table, slot = torch.zeros(1, 0, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    return ops.Batch(
        [new], [cached + new], table, torch.zeros(new, dtype=torch.int32), state_reads=slot, state_writes=slot
    )


def arguments_of(contract, spec, tokens):
    more = {"has_bias": True} if contract is ops.CausalConv1d else {}
    return contract._arguments(Inputs(F32, Limits()), spec, step(0, tokens), 2, F32, **more)


class Work(TorchDispatchMode):
    """Counts torch's calls that compute, and notes the largest tensor that one of them makes."""

    calls = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls += not op.is_view
        if not (op.is_view or op._schema.is_mutable or "empty" in op.name()):
            self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result))])
        return result


@each_op
@pytest.mark.parametrize("tokens", [2048, pytest.param(32768, marks=pytest.mark.long)])
def test_prefill_is_linear_in_time_and_flat_in_memory(contract, spec, tokens):
    works = []
    for count in (1024, tokens, 1):
        arguments = arguments_of(contract, spec, count)
        with Work() as work:
            contract(spec, Limits())(**arguments)
        works.append(work)
    assert works[1].largest == works[0].largest
    assert works[1].calls <= works[0].calls * tokens / 1024 < works[2].calls * tokens / 4


@each_op
def test_pieces_give_what_the_whole_gives_even_after_nan_in_the_slot(contract, spec):
    op, arguments = contract(spec, Limits()), arguments_of(contract, spec, 200)
    expected, state = [op(**arguments), arguments["state"][1].clone()], arguments["state"].fill_(torch.nan)
    pieces, cached = [], 0
    for new in (1, 2, 70, 1, 126):
        own = {name: x[cached : cached + new] for name, x in arguments.items() if name in BY_TOKEN}
        pieces.append(op(**arguments | own | {"batch": step(cached, new)}))
        cached += new
    assert difference([torch.cat(pieces), state[1]], expected)[0] < 2e-5


@pytest.mark.parametrize("a_log", [-30.0, 8.0])
@pytest.mark.parametrize("spec", [DELTA, replace(DELTA, decay_by_channel=True, beta_scale=2.0)])
def test_the_delta_rule_bears_a_repeated_token_and_any_decay(spec, a_log):
    arguments = arguments_of(ops.GatedDelta, spec, 130)
    arguments["key"] = arguments["key"][:1].expand(130, -1, -1)
    arguments["beta"].fill_(3)
    arguments["a_log"].fill_(a_log)
    expected = FORMULAS["gated_delta"](spec, *map(widened, arguments.values()))
    actual = [ops.GatedDelta(spec, Limits())(**arguments), arguments["state"]]
    assert difference(actual, [x.float() for x in expected])[0] < 1e-4
