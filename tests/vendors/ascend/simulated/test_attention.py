"""The attention kernels' numbers on each of their paths, at lengths that `dlpatch verify` does not reach."""

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.inputs import Inputs
from dlpatch.vendors.ascend import installation, simulator, vendor
from dlpatch.vendors.ascend.simulator.rules import Card

from .common import CHIP, not_310p, only_310p, with_graphs

STEPS = {
    "prompts": [(0, 13), (0, 150), (0, 150)],
    "prefix hit": [(256, 45)],
    "decode": [(5, 1), (127, 1), (128, 1), (400, 1)],
    "prompt among decodes": [(300, 1), (0, 140), (7, 1)],
}
HEADS = [(4, 2, 64), (2, 2, 96), (2, 1, 256), (2, 2, 128)]


def kernel_for(contract, spec):
    [kernel] = [kernel for kernel in vendor.kernels() if issubclass(kernel, contract)]
    return None if kernel.unsupported(spec) else kernel(spec, vendor.limits())


def paged_inputs(make, spec, lengths):
    batch = make.batch(lengths, 128)
    query, key, value = make.fused(
        len(batch.slots), (spec.heads, spec.kv_heads, spec.kv_heads), spec.head_dim
    )
    caches = [make.cache(batch, 128, spec.kv_heads, spec.head_dim, new) for new in (key, value)]
    return query, key, value, *caches, batch


def assert_close(found, expected):
    error = (found.cpu().float() - expected.float()).abs().max() / expected.float().abs().max()
    assert error <= ops.PagedAttention.tolerance(expected.dtype)


def check(contract, spec, inputs):
    found = kernel_for(contract, spec)(*(x.to("npu") for x in inputs))
    assert_close(found, contract(spec, vendor.limits())(*inputs))


def attention_spec(dtype, heads, window):
    sizes = dict(zip(("heads", "kv_heads", "head_dim"), heads, strict=True))
    return ops.AttentionSpec(dtype=dtype, scale=0.2, sliding_window=window, **sizes)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("heads", HEADS[:2] if CHIP == "310P" else HEADS, ids=str)
def test_paged_attention(cann, heads, window, reasons):
    # The 128 is float16, which CANN 8.3 does not pack.
    dtype = torch.float16 if CHIP == "310P" or heads[2] == 128 else torch.bfloat16
    spec, make = attention_spec(dtype, heads, window), Inputs(dtype, vendor.limits())
    for lengths in STEPS.values():
        check(ops.PagedAttention, spec, paged_inputs(make, spec, lengths))
    assert not reasons


@only_310p
@pytest.mark.parametrize("window", [None, 2100])
@pytest.mark.parametrize("lengths", [[(0, 2200)], [(1990, 200)], [(2500, 131)], [(3, 1)] * 260], ids=len)
def test_310p_beyond_its_mask_and_its_batch(lengths, window, reasons):
    spec = attention_spec(torch.float16, (2, 1, 32), window)
    check(ops.PagedAttention, spec, paged_inputs(Inputs(spec.dtype, vendor.limits()), spec, lengths))
    assert not reasons


@not_310p
@pytest.mark.parametrize("new", [1, 20])
def test_a_prefix_shared_by_more_sequences_than_the_cache_could_hold(cann, new, monkeypatch, reasons):
    monkeypatch.setattr(simulator._machines[0], "refuses_mixed_batch", False)
    spec = attention_spec(torch.bfloat16, HEADS[0], None)
    *tensors, batch = paged_inputs(Inputs(spec.dtype, vendor.limits()), spec, [(300, new)])
    tensors[:3] = (x.repeat(4, 1, 1) for x in tensors[:3])
    shared = type(batch)([new] * 4, [300 + new] * 4, batch.block_table.repeat(4, 1), batch.slots.repeat(4))
    check(ops.PagedAttention, spec, (*tensors, shared))
    assert not reasons


@not_310p
def test_latent_prefill_of_more_than_16_queries(cann, reasons):
    spec = ops.LatentAttentionSpec(dtype=torch.float16, heads=2, latent_dim=512, rope_dim=64, scale=0.05)
    make = Inputs(spec.dtype, vendor.limits())
    batch = make.batch([(0, 16), (9, 1), (120, 35)], 128)
    queries = [make.normal(len(batch.slots), 2, size) for size in (512, 64)]
    check(
        ops.LatentAttention, spec, (*queries, *(make.cache(batch, 128, 1, size) for size in (512, 64)), batch)
    )
    assert not reasons


@pytest.mark.parametrize("size", [72, 104])
@pytest.mark.parametrize("lengths", [[30, 30], [9, 40, 21]], ids=str)
def test_vision_heads_are_padded_inside_the_kernel(cann, size, lengths, reasons):
    dtype = getattr(torch, vendor.limits().dtypes[0])
    spec = ops.VisionAttentionSpec(dtype=dtype, heads=2, head_dim=size, scale=size**-0.5)
    inputs = Inputs(dtype, vendor.limits()).fused(sum(lengths), (2, 2, 2), size)
    found = kernel_for(ops.VisionAttention, spec)(*(x.npu() for x in inputs), lengths)
    assert_close(found, ops.VisionAttention(spec, vendor.limits())(*inputs, lengths))
    assert not reasons


@with_graphs
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_a_graph_follows_the_lengths_across_the_window(cann, heads, reasons, device):
    spec = attention_spec(torch.float16, heads, 100)
    *tensors, batch = paged_inputs(Inputs(spec.dtype, vendor.limits()), spec, [(299, 1), (140, 1)])
    kernel, reference = kernel_for(ops.PagedAttention, spec), ops.PagedAttention(spec, vendor.limits())
    query, *others = (x.npu() for x in tensors)
    graphs = DecodeGraphs(
        lambda step, q: kernel(q, *others, step),
        device.new_graph,
        max_batch=2,
        max_blocks=4,
        block_size=128,
        spare_block=0,
    )
    replays = simulator.counts_so_far()["graph replays"]
    for kv_lens in ([20, 99], [100, 101], [229, 130], [300, 141]):
        step = batch.replace(kv_lens=kv_lens)
        assert_close(graphs(step.to("npu"), query), reference(*tensors, step))
    assert simulator.counts_so_far()["graph replays"] - replays >= 3
    assert not reasons


@not_310p
def test_an_unknown_cann_is_not_trusted_with_a_window(monkeypatch, reasons):
    unknown = installation.Cann(installation.cann().soc, "10.0.0")
    for module in ("kernels.support", "kernels.attention", "installation"):
        monkeypatch.setattr(f"dlpatch.vendors.ascend.{module}.cann", lambda: unknown)
    monkeypatch.setattr(simulator._machines[0], "card", Card(CHIP, (9, 0)))
    spec = attention_spec(torch.float16, HEADS[0], 100)
    check(ops.PagedAttention, spec, paged_inputs(Inputs(spec.dtype, vendor.limits()), spec, STEPS["decode"]))
    assert ["version of CANN" in reason for reason in reasons] == [True]
