"""Every instruction set against the reference, on one thread and on several."""

import threading

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from tests.vendors.cpu import ragged, ragged_layers
from tests.vendors.cpu.native import NATIVE, native

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@DTYPES
@pytest.mark.parametrize("name", NATIVE)
def test_the_cases_of_verify(name, dtype, assert_match):
    assert_match(cases(ops.CONTRACTS[name], dtype, Limits()))


@DTYPES
@pytest.mark.parametrize("group_of_ops", [*ragged.GROUPS, *ragged_layers.GROUPS])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_ragged_shapes(group_of_ops, dtype, seed, assert_match):
    assert_match(ragged.calls(group_of_ops, dtype, seed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_is_torchs_for_every_16_bit_value(dtype, isas, choose_isa):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]
    if dtype == torch.bfloat16:  # the conversion instruction flushes subnormals
        values = values[:, ~(values[0].abs() < 1e-35)]
    norm = native(ops.AddRmsNorm, ops.NormSpec(dtype=dtype, size=values.shape[1], eps=1e-5))
    for isa in isas:
        choose_isa(isa)
        _, total = norm(values * 0.37, values.clone(), values[0])
        torch.testing.assert_close(total, values * 0.37 + values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_far_from_zero(activation, isas, choose_isa):
    gates = torch.tensor([-1e4, -200, -88.5, -20, -1e-6, 0, 1e-6, 20, 88.5, 200, 1e4, torch.nan])
    x = torch.cat((gates, torch.ones_like(gates)))[None]
    spec = ops.ActivationSpec(dtype=torch.float32, size=len(gates), activation=activation)
    for isa in isas:
        choose_isa(isa)
        expected = ops.GatedActivation(spec, Limits())(x)
        torch.testing.assert_close(native(ops.GatedActivation, spec)(x), expected, equal_nan=True)


def test_an_argument_passed_twice_is_not_overwritten_twice():
    x, weight = torch.randn(3, 8), torch.randn(8)
    spec = ops.NormSpec(dtype=torch.float32, size=8, eps=1e-5)
    expected = ops.AddRmsNorm(spec, Limits())(x, x, weight)
    torch.testing.assert_close(native(ops.AddRmsNorm, spec)(x, x, weight), expected)

    heads, cos, sin = torch.randn(3, 2, 8), torch.randn(3, 4), torch.randn(3, 4)
    spec = ops.RotarySpec(dtype=torch.float32, head_dim=8, rotary_dim=8)
    expected = ops.Rotary(spec, Limits())(heads, heads, cos, sin)
    torch.testing.assert_close(native(ops.Rotary, spec)(heads, heads, cos, sin), expected)


def test_caches_may_share_their_pages():
    make = Inputs(torch.float32, Limits())
    batch, (query, key, value) = make.batch([(40, 1), (7, 19)], 16), make.fused(20, (4, 2, 2), 32)
    pages = make.normal(8, 3, 16, 2, 32)
    wanted_pages = pages.clone()
    cache = ops.CacheSpec(dtype=torch.float32, kv_heads=2, head_dim=32)
    spec = ops.AttentionSpec(dtype=torch.float32, heads=4, kv_heads=2, head_dim=32, scale=0.2)
    own = pages[:, 0].clone(), pages[:, 2].clone()
    ops.CacheWrite(cache, Limits())(key, value, *own, batch)
    wanted_pages[:, 0], wanted_pages[:, 2] = own

    native(ops.CacheWrite, cache)(key, value, pages[:, 0], pages[:, 2], batch)
    assert torch.equal(pages, wanted_pages)
    actual = native(ops.PagedAttention, spec)(query, key, value, pages[:, 0], pages[:, 2], batch)
    torch.testing.assert_close(actual, ops.PagedAttention(spec, Limits())(query, key, value, *own, batch))


def test_python_threads_may_call_at_once():
    linear = native(ops.Linear, ops.LinearSpec(dtype=torch.float32, in_features=200, out_features=300))
    weight, inputs, results = torch.randn(300, 200), [torch.randn(n, 200) for n in (1, 20, 70)], {}

    def work(x):
        torch.set_num_threads(2)
        results[len(x)] = [linear(x, weight) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        torch.testing.assert_close(results[len(x)], [x @ weight.T] * 20, rtol=1e-4, atol=1e-4)
