"""What a real engine and device ask beyond the cases: layouts, stale memory, large offsets and graphs."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import Call, cases, difference
from dlpatch.kernels.graph import capture_refusals
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.ops.attention import level
from dlpatch.kernels.ops.experts.plain import routed_tokens
from dlpatch.vendors.shared.stream_graph import StreamGraph
from tests.kernels.portable.common import LIMITS, NAMES, assert_right, tier, tokens_of
from tests.vendors.stand_ins.runtime import Graph, Runtime, opaque_kernel

HALF = torch.float16
# One op for each kernel that addresses a state.
STATEFUL = [
    *("cache_write", "paged_attention", "latent_attention", "index_top_k"),
    *("causal_conv1d", "gated_delta", "selective_scan"),
]
# An 8B model's layer.
HEADS = ops.AttentionSpec(dtype=HALF, heads=32, kv_heads=8, head_dim=128, scale=128**-0.5)


def labelled(name, *labels, limits=LIMITS):
    return [call for call in cases(ops.CONTRACTS[name], HALF, limits) if call.label.startswith(labels)]


def attention_call(spec, lengths, block_size=16):
    make = Inputs(spec.dtype, LIMITS)
    batch = make.batch(lengths, block_size)
    query, key, value = make.fused(
        len(batch.slots), (spec.heads, spec.kv_heads, spec.kv_heads), spec.head_dim
    )
    level(spec, query)
    caches = [make.cache(batch, block_size, spec.kv_heads, spec.head_dim, new) for new in (key, value)]
    names = "query", "key", "value", "key_cache", "value_cache", "batch"
    return Call(ops.PagedAttention, spec, dict(zip(names, (query, key, value, *caches, batch), strict=True)))


def assert_same(call, result, arguments=None):
    reference, arguments = call.contract(call.spec, LIMITS), arguments or call.arguments
    actual = reference.comparable(result, arguments) + [arguments[name] for name in reference.caches]
    error, problem = difference(actual, call.to("cpu").run(reference))
    assert error <= call.tolerance, problem


@pytest.mark.long
@pytest.mark.parametrize("layout", ["head_major", "nz"])
def test_the_other_layouts_of_a_cache(layout):
    limits = replace(LIMITS, cache_layout=layout)
    for name in ("cache_write", "paged_attention", "latent_attention", "int8_paged_attention", "index_top_k"):
        assert_right(labelled(name, "decode", limits=limits)[:3], cache_layout=layout, cores=1)


@pytest.mark.parametrize("window", [None, 24])
def test_nothing_is_read_from_slots_and_blocks_that_hold_no_visible_token(window):
    call = attention_call(replace(HEADS, heads=2, kv_heads=1, sliding_window=window), [(300, 1), (90, 21)])
    poisoned = call.to("cpu")
    for name in call.contract.caches:
        cache = poisoned.arguments[name]
        cache[cache == 100] = torch.nan
    table = poisoned.arguments["batch"].block_table
    table[table == 0] = 2**30
    if window:
        table[:, :4] = -(2**30)
    assert_same(call, tier().build(call.contract, call.spec)(*poisoned.arguments.values()))


def test_a_real_layer_with_a_long_context_and_a_short_one():
    assert_right([attention_call(HEADS, [(4500, 1), (2, 1)])], cores=32)


@pytest.mark.long
def test_a_real_layer_with_a_prompt_over_history_beside_a_decode():
    assert_right([attention_call(HEADS, [(700, 150), (2000, 1), (0, 70)], block_size=128)])


def moved_far_back(*stacks):
    """Puts rows before each, so that the first begins beyond 2**31 values. They take no memory."""
    skipped = 2**31 // stacks[0][0].numel() + 1
    results = [x.new_empty(skipped + len(x), *x.shape[1:]) for x in stacks]
    for result, x in zip(results, stacks, strict=True):
        result[skipped:] = x
    return skipped, results


@pytest.mark.parametrize("name", STATEFUL)
def test_state_beyond_two_billion_values(name):
    call = labelled(name, "decode")[0]
    arguments, op = call.to("cpu").arguments, tier(cores=1).build(call.contract, call.spec)
    skipped, caches = moved_far_back(*(arguments[each] for each in op.caches))
    arguments |= zip(op.caches, caches, strict=True)
    batch = arguments["batch"]
    if batch.state_reads is None:
        moved = {
            "block_table": batch.block_table + skipped,
            "slots": batch.slots + skipped * caches[0].shape[1],
        }
    else:
        moved = {"state_reads": batch.state_reads + skipped, "state_writes": batch.state_writes + skipped}
    result = op(*replace(call, arguments=arguments | {"batch": batch.replace(**moved)}).prepared(op))
    assert_same(call, result, arguments | {each: arguments[each][skipped:] for each in op.caches})


def test_an_expert_beyond_two_billion_weights():
    spec = ops.ExpertsSpec(dtype=HALF, experts=4, hidden_size=128, intermediate_size=64)
    make = Inputs(HALF, LIMITS)
    call = Call(ops.Experts, spec, routed_tokens(make, spec, 2) | ops.Experts.example(make, spec))
    x, weights, ids, gate_up, down = call.arguments.values()
    skipped, stacks = moved_far_back(gate_up, down)
    op = tier().build(ops.Experts, replace(spec, experts=len(stacks[0])))
    assert_same(call, op(x, weights, ids + skipped, *stacks))


@pytest.mark.parametrize("tokens", [pytest.param(700, marks=pytest.mark.long), 40])
def test_experts_that_most_tokens_choose_and_experts_that_none_does(tokens):
    spec = ops.ExpertsSpec(dtype=HALF, experts=12, hidden_size=64, intermediate_size=32, local=(1, 11))
    make = Inputs(HALF, LIMITS)
    arguments = routed_tokens(make, spec, tokens) | ops.Experts.example(make, spec)
    ids = arguments["ids"]
    ids[ids % 3 == 1], ids[::7, 0] = 5, -1
    assert_right([Call(ops.Experts, spec, arguments)])


def test_a_row_of_nan_still_names_experts_that_exist():
    spec = ops.RoutingSpec(dtype=HALF, experts=60, top_k=4, groups=3, top_groups=2)
    _, ids = tier().build(ops.MoeRouting, spec)(torch.full((1, 60), torch.nan, dtype=HALF))
    assert ids.min() >= 0 and ids.max() < 60


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_that_was_captured_on_padding_replays_a_real_step(name, monkeypatch):
    monkeypatch.setattr(GridExecutor, "__call__", opaque_kernel(GridExecutor.__call__))
    short = (call for call in cases(ops.CONTRACTS[name], HALF, LIMITS) if 1 < tokens_of(call) <= 16)
    calls = [next(short), *labelled(name, "chains of drafts", "a draft a row")[:1]]
    for call in calls:
        op, real = tier(cores=8).build(call.contract, call.spec), call.to("cpu").arguments
        arguments, batch = tree_map_only(torch.Tensor, torch.ones_like, real), real.get("batch")
        if batch:
            # A recurrent op reads no table, so any block will do.
            spare = ops.Spare(0, real[op.caches[0]].shape[1] if batch.state_reads is None else 512)
            arguments["batch"] = batch.new_static(len(batch), 1100 // spare.block_size, spare)
        graph = StreamGraph(Runtime("CUDAGraph"), Graph())
        with capture_refusals() as refusals:
            result = graph.capture(lambda: op(*replace(call, arguments=arguments).prepared(op)), batch)  # noqa: B023
        assert not refusals
        for buffer, value in zip(tree_leaves(arguments), tree_leaves(real), strict=True):
            if isinstance(value, torch.Tensor):
                buffer.copy_(value)
        if batch:
            arguments["batch"].copy_from(batch, spare)
        graph.replay(batch)
        assert_same(call, result, arguments | ({"batch": batch} if batch else {}))


def test_a_device_with_too_little_shared_memory_gets_the_reference_by_name():
    call = attention_call(HEADS, [(20, 1)])
    with fallbacks.diverted() as reasons:
        result = tier(shared_memory=8192).build(call.contract, call.spec)(*call.arguments.values())
    assert reasons == ["no tile of the Triton kernel fits into 8192 bytes of shared memory"]
    assert_same(call, result)


@pytest.mark.parametrize(
    ("contract", "spec", "reason"),
    [
        (ops.PagedAttention, replace(HEADS, head_dim=1024), "heads of at most 512"),
        (ops.RmsNorm, ops.NormSpec(dtype=HALF, size=40000, eps=0), "at most 32768 values"),
        (ops.RmsNorm, ops.NormSpec(dtype=torch.bfloat16, size=64, eps=0), "interpreter cannot compute"),
    ],
)
def test_a_layer_beyond_the_limits_gets_the_reference_by_name(contract, spec, reason):
    with fallbacks.diverted() as reasons:
        assert type(tier().build(contract, spec)) is contract
    assert reason in reasons[0]
