"""The kernels of an int8 cache on each of their paths, in graphs, and at real models' sizes."""

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.call import Call, cases, difference
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.inputs import Inputs
from dlpatch.vendors.ascend import simulator, vendor

from .common import CHIP, not_310p, with_graphs
from .legality import every_card, meta, on_card
from .real_models import SHARES
from .test_attention import STEPS, attention_spec, kernel_for
from .test_legal_attention import FUSED, RESULTS, paged_step

DTYPE = getattr(torch, vendor.limits().dtypes[0])
DRAFTS = [(300, 3), (126, 4), (0, 2), (9, 1)]


def latent_spec(dtype):
    return ops.LatentAttentionSpec(dtype=dtype, heads=2, latent_dim=512, rope_dim=64, scale=0.05)


def call_for(spec, lengths):
    make = Inputs(spec.dtype, vendor.limits())
    steps = [(make.batch(lengths, 128), 128, "")]
    if isinstance(spec, ops.LatentAttentionSpec):
        return Call(ops.Int8LatentAttention, *next(ops.Int8LatentAttention._calls(make, spec, steps)))
    return Call(ops.Int8PagedAttention, *next(ops.Int8PagedAttention._calls(make, spec, steps, True)))


def check(call):
    found = call.to("npu").run(kernel_for(call.contract, call.spec))
    error, problem = difference(found, call.run(call.contract(call.spec, vendor.limits())))
    assert error <= call.tolerance, problem


@pytest.fixture(autouse=True)
def mixed_batches(monkeypatch):
    monkeypatch.setattr(simulator._machines[0], "refuses_mixed_batch", False)


def test_drafts_and_prompts_beyond_a_window(cann, reasons):
    for lengths in (STEPS["prompt among decodes"], DRAFTS):
        check(call_for(attention_spec(DTYPE, (4, 2, 64), 100), lengths))
    assert not reasons


def test_long_histories_are_copied_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("dlpatch.vendors.ascend.kernels.int8_steps._COPIED_TOKENS", 512)
    check(
        call_for(attention_spec(DTYPE, (2, 1, 64), None), [(600, 20), (3, 20), (130, 9), (5, 1), (140, 30)])
    )


@not_310p
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_latent_attention(dtype, reasons):
    for lengths in ([(0, 16), (9, 1), (120, 35)], [(1500, 1)], DRAFTS):
        check(call_for(latent_spec(dtype), lengths))
    assert not reasons


@not_310p
def test_a_latent_query_of_zeros_still_attends_by_its_rope():
    call = call_for(latent_spec(torch.bfloat16), [(40, 1)])
    call.arguments["query_latent"].zero_()
    check(call)


@with_graphs
@pytest.mark.parametrize(
    "spec",
    [attention_spec(torch.float16, (4, 2, 128), 100), latent_spec(torch.bfloat16)],
    ids=["plain", "latent"],
)
def test_a_graph_writes_and_follows_the_lengths(spec, reasons, device):
    call = call_for(spec, [(299, 1), (140, 1)])
    is_latent, placed = call.contract is ops.Int8LatentAttention, call.to("npu")
    contract = ops.Int8LatentCacheWrite if is_latent else ops.Int8CacheWrite
    sizes = {"latent_dim": 512, "rope_dim": 64} if is_latent else {"kv_heads": 2, "head_dim": 128}
    stored = (ops.LatentCacheSpec if is_latent else ops.CacheSpec)(dtype=spec.dtype, **sizes)

    def layer(call, attend, write):
        *arguments, _ = call.prepared(attend)
        *_, first, second, steps = list(call.arguments.values())[:-1]
        steps = steps if is_latent else write.prepare(*steps)

        def step(batch, new):
            write(*(new.split([512, 64], -1) if is_latent else new.chunk(2, 1)), first, second, steps, batch)
            return attend(*arguments, batch)

        return step

    reference = layer(call, call.contract(spec, vendor.limits()), contract(stored, vendor.limits()))
    step = layer(placed, kernel_for(call.contract, spec), kernel_for(contract, stored))
    graphs = DecodeGraphs(step, device.new_graph, max_batch=2, max_blocks=4, block_size=128, spare_block=0)
    replays, table = simulator.counts_so_far()["graph replays"], call.arguments["batch"].block_table
    for kv_lens in ([2, 99], [3, 101], [229, 130], [300, 1]):
        slots = torch.stack(
            [row[(n - 1) // 128] * 128 + (n - 1) % 128 for row, n in zip(table, kv_lens, strict=True)]
        )
        batch = ops.Batch([1, 1], kv_lens, table, slots)
        new = torch.randn((2, 576) if is_latent else (2, 4, 128)).to(spec.dtype)
        assert difference([graphs(batch.to("npu"), new.npu())], [reference(batch, new)])[0] <= call.tolerance
    assert simulator.counts_so_far()["graph replays"] - replays >= 3
    assert not reasons


def test_both_writes_have_a_kernel_that_is_exact():
    for contract in [ops.Int8CacheWrite] + [ops.Int8LatentCacheWrite] * (CHIP != "310P"):
        check(next(cases(contract, DTYPE, vendor.limits())))


@every_card
@pytest.mark.parametrize("lengths", [[(9000, 1)] * 64, [(40000, 3)] * 64, [(0, 2500), (60000, 300)]], ids=len)
def test_real_models_are_legal(chip, cann, lengths):
    results = RESULTS | {
        f"{FUSED}_v2": lambda query, **_: (torch.empty_like(query, dtype=torch.bfloat16), query.new_empty(0)),
        "npu_dynamic_quant": lambda input, **_: (input.to(torch.int8), input[..., 0].float()),
    }
    tokens = sum(new for _, new in lengths)
    chosen = [
        m for m in SHARES if m.name.startswith(("Qwen3", "Mistral", "DeepSeek")) and m.name.endswith("/1")
    ]
    assert {bool(model.latent) for model in chosen} == {False, True}
    for model in chosen if chip != "310P" or len(lengths) == 2 else ():
        with on_card(chip, cann, **results) as card:
            dtype, widths = (
                card.dtypes[0],
                [(1, n) for n in model.latent or ()] or [(model.kv_heads, model.head_dim)] * 2,
            )
            batch, caches = paged_step(model, lengths, 128, list(map(torch.Size, widths)), dtype)
            queries = [meta(tokens, model.heads, width[1], dtype=dtype) for width in widths]
            if model.latent:
                spec = ops.LatentAttentionSpec(
                    dtype=dtype, heads=model.heads, scale=0.1, latent_dim=512, rope_dim=64
                )
                kernel, scale = card.build(ops.Int8LatentAttention, spec), meta(1, dtype=torch.float32)
                arguments = *queries, caches[0].to(torch.int8), caches[1], scale
            else:
                spec = attention_spec(dtype, (model.heads, *widths[0]), model.window)
                kernel, scale = card.build(ops.Int8PagedAttention, spec), meta(1, *widths[0], dtype=dtype)
                arguments = queries[0], *(x.to(torch.int8) for x in caches), (None, None, scale, scale)
            assert kernel is not None or chip == "310P"
            assert kernel is None or kernel(*arguments, batch).shape == queries[0].shape
        assert not card.fallbacks, model.name
        if len(lengths) == 64:
            assert sum(name.startswith(FUSED) for name in card.calls) == 1, model.name
