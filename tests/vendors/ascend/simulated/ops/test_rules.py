"""Calls that the rules of the ops other than attention refuse on one card, and take on another."""

import pytest
import torch
import torch_npu

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend import simulator
from dlpatch.vendors.ascend.simulator import rules
from dlpatch.vendors.ascend.simulator.counts import AI_CPU

from ..common import CHIP, half, not_310p
from ..legality import meta


def floats(*shape, dtype=torch.float16):
    return meta(*shape, dtype=dtype)


def rotary(heads, width, dtype=torch.float16):
    x, angles = floats(1, 99, heads, width, dtype=dtype), floats(1, 99, 1, width, dtype=dtype)
    return "npu_apply_rotary_pos_emb", (x, x, angles, angles), {"layout": "BSND"}


def sorting(width=64, count_type=1):
    options = {"active_num": 8, "expert_num": 8, "expert_tokens_num_flag": True, "quant_mode": -1}
    arguments = floats(4, width), meta(4, 2, dtype=torch.int32)
    return "npu_moe_init_routing_v2", arguments, {**options, "expert_tokens_num_type": count_type}


def grouped(groups, outputs):
    options = {"group_list": meta(groups, dtype=torch.int64), "split_item": 2, "group_type": 0}
    return "npu_grouped_matmul", ([floats(4, 64)], [floats(groups, 64, outputs)]), options


def int8_product():
    arguments = meta(4, 64, dtype=torch.int8), meta(64, 32, dtype=torch.int8), meta(32, dtype=torch.float32)
    return "npu_quant_matmul", arguments, {"pertoken_scale": meta(4, dtype=torch.float32), "output_dtype": 5}


def quantised_groups(x, weight, inputs=64, **lists):
    """Two groups with 32 outputs. Each of `lists` is the dtype of an argument, and then its shape."""
    weight = meta(2, inputs, 4 if weight is torch.int32 else 32, dtype=weight)
    options = {name: [meta(*shape, dtype=dtype)] for name, (dtype, *shape) in lists.items()}
    options |= {"group_list": meta(2, dtype=torch.int64), "split_item": 2, "group_type": 0}
    options |= {"group_list_type": 1, "output_dtype": 15}
    return "npu_grouped_matmul", ([meta(4, inputs, dtype=x)], [weight]), options


def w4a8_groups(inputs=64, **changes):
    lists = {"scale": (torch.int64, 2, 1, 32), "bias": (torch.float32, 2, 32)}
    lists |= {"per_token_scale": (torch.float32, 4)} | changes
    return quantised_groups(torch.int8, torch.int32, inputs, **lists)


def weight_only_groups(weight):
    scales = torch.bfloat16, 2, 2, 32
    return quantised_groups(torch.bfloat16, weight, antiquant_scale=scales, antiquant_offset=scales)


def rounding(zeros, div_mode):
    arguments = floats(4, 64), meta(1, dtype=torch.float32), meta(1, dtype=zeros), 12
    return "npu_quantize", arguments, {"div_mode": div_mode}


def delta(op="recurrent", state=torch.bfloat16, slots=4, heads=2, **options):
    x, lengths = floats(4, heads, 128, dtype=torch.bfloat16), meta(4, dtype=torch.int32)
    states = meta(slots, heads, 128, 128, dtype=state)
    options |= {"beta": x[..., 0], "scale": 1.0, "actual_seq_lengths": lengths}
    if op == "chunk":
        return "npu_chunk_gated_delta_rule", (x, x, x), options | {"initial_state": states}
    return "npu_recurrent_gated_delta_rule", (x, x, x, states), options | {"ssm_state_indices": lengths}


def sparse(op, arguments, **options):
    lengths = meta(4, dtype=torch.int32)
    keys = "key" if op.endswith("indexer") else "kv"
    options |= {"actual_seq_lengths_query": lengths, f"actual_seq_lengths_{keys}": lengths}
    options |= {"layout_query": "TND", f"layout_{keys}": "PA_BSND", "block_table": lengths[:, None]}
    return op, arguments, options


def indexer(size=128, weights=torch.float16, **options):
    arguments = floats(4, 64, size), floats(9, 128, 1, size), floats(4, 64, dtype=weights)
    return sparse("npu_lightning_indexer", arguments, **options)


def sparse_attention(heads=16, mode=2):
    cache, indices = floats(9, 128, 1, 512), meta(4, 1, 2048, dtype=torch.int32)
    ropes = {"query_rope": floats(4, heads, 64), "key_rope": floats(9, 128, 1, 64)}
    arguments = floats(4, heads, 512), cache, cache, indices, 0.1
    return sparse("npu_sparse_flash_attention", arguments, attention_mode=mode, **ropes)


def int8_indexer(heads=64, scales=torch.float16):
    query, keys = meta(4, heads, 128, dtype=torch.int8), meta(9, 128, 1, 128, dtype=torch.int8)
    both = floats(4, heads, dtype=scales), floats(9, 128, 1, dtype=scales)
    return sparse("npu_quant_lightning_indexer", (query, keys, floats(4, heads), *both, 0, 0))


def int8_sparse_attention(heads=16, width=656):
    cache, indices = meta(9, 128, 1, width, dtype=torch.int8), meta(4, 1, 2048, dtype=torch.int32)
    arguments = floats(4, heads, 576), cache, cache, indices, 0.1, 2, 2
    return sparse("npu_kv_quant_sparse_flash_attention", arguments, attention_mode=2)


def sinks(size=64, dtype=torch.bfloat16):
    x, lengths = floats(4, 2, size, dtype=torch.bfloat16), {"actual_seq_qlen": [4], "actual_seq_kvlen": [4]}
    options = {"input_layout": "TND", "num_query_heads": 2, "learnable_sink": floats(2, dtype=dtype)}
    return "npu_fused_infer_attention_score_v2", (x, x, x), options | lengths


def shifted(keys):
    x = floats(1, 4, 2, 64)
    options = {"input_layout": "BSND", "num_heads": 2, "pse_shift": floats(1, 2, 4, keys)}
    return "npu_fused_infer_attention_score", (x, x, x), options


A2_FIRST, A2_LAST = rules.Card("A2", (8, 3)), rules.Card("A2", (9, 1))
A2_OLD, A2_NEW = rules.Card("A2", (8, 5)), rules.Card("A2", (9, 0))
P_OLD, P_NEW = rules.Card("310P", (8, 5)), rules.Card("310P", (9, 1))


@pytest.mark.parametrize(
    ("call", "refused_on", "reason", "taken_on"),
    [
        (rotary(40, 128, torch.bfloat16), A2_NEW, "must fit the unified buffer", None),
        (rotary(77, 128), A2_NEW, "must fit the unified buffer", P_OLD),
        (rotary(8, 64), rules.Card("A2", (8, 3)), "head size must be 128", A2_OLD),
        (rotary(128, 64), A2_OLD, "at most 255 heads", None),
        (sorting(count_type=0), A2_OLD, "expert_tokens_num_type must be 1 or 2", A2_NEW),
        (sorting(width=48), P_NEW, "multiple of 32", A2_OLD),
        (("npu_swiglu", (floats(4, 96),), {}), P_NEW, "multiple of 64 bytes", A2_OLD),
        (("npu_moe_gating_top_k_softmax", (floats(4, 16), None, 2), {}), P_OLD, "not built", P_NEW),
        (("npu_moe_gating_top_k_softmax", (floats(4, 8), None, 2), {}), P_NEW, "multiple of 16", A2_OLD),
        (("npu_moe_gating_top_k", (floats(4, 16), 2), {"renorm": 1}), A2_OLD, "renorm must be 0", None),
        (("npu_top_k_top_p", (floats(4, 99), floats(4)), {}), P_NEW, "not built", A2_OLD),
        (grouped(8, 24), P_NEW, "N must be a multiple of 16", A2_OLD),
        (grouped(1025, 32), A2_NEW, "at most 1024 groups", None),
        (int8_product(), P_OLD, "no pertoken_scale", P_NEW),
        (quantised_groups(torch.int8, torch.int8, scale=(torch.bfloat16, 2, 32)), P_NEW, "float16", A2_OLD),
        (
            quantised_groups(torch.int8, torch.int8, scale=(torch.float32, 2, 32)),
            A2_OLD,
            "bfloat16 for",
            None,
        ),
        (w4a8_groups(), P_NEW, "must be float16", A2_OLD),
        (w4a8_groups(96), A2_OLD, "multiple of 64 up to 18432", None),
        (w4a8_groups(18496), A2_OLD, "multiple of 64 up to 18432", None),
        (w4a8_groups(scale=(torch.int64, 2, 32)), A2_OLD, "int64 [matrices, groups, N]", None),
        (w4a8_groups(bias=(torch.int32, 2, 32)), A2_OLD, "reads a float32 bias", None),
        (weight_only_groups(torch.int32), P_NEW, "must be float16", A2_OLD),
        (weight_only_groups(torch.int8), A2_OLD, "by channel unless", None),
        (rounding(torch.float32, div_mode=True), A2_OLD, "needs integer zero points", None),
        (rounding(torch.float32, div_mode=False), A2_OLD, "needs the input's dtype", None),
        (("npu_dequant_swiglu_quant", (floats(4, 96),), {"quant_mode": 1}), P_NEW, "not built", A2_OLD),
        (("npu_clipped_swiglu", (floats(4, 96),), {}), A2_FIRST, "not built", A2_OLD),
        (delta(), A2_FIRST, "not built", A2_OLD),
        (delta(state=torch.float32), A2_LAST, "must be bfloat16", None),
        (delta(gk=meta(4, 2, 128, dtype=torch.float32)), A2_OLD, "there is no gk", A2_NEW),
        (delta(slots=3), A2_NEW, "as many slots", A2_OLD),
        (delta("chunk"), A2_NEW, "not built", A2_LAST),
        (delta("chunk", heads=128), A2_LAST, "at most 64 heads", None),
        (indexer(), P_NEW, "not built", A2_OLD),
        (indexer(size=64), A2_OLD, "must be 128", None),
        (indexer(weights=torch.float32), A2_OLD, "one dtype", None),
        (indexer(sparse_count=2049), A2_OLD, "1 to 2048", None),
        (int8_indexer(heads=32), A2_NEW, "exactly 64 heads", A2_LAST),
        (int8_indexer(scales=torch.float32), A2_LAST, "must be float16", None),
        (int8_sparse_attention(), A2_FIRST, "not built", A2_OLD),
        (int8_sparse_attention(heads=48), A2_OLD, "a power of two", None),
        (int8_sparse_attention(width=576), A2_OLD, "the key 656", None),
        (sparse_attention(), A2_FIRST, "not built", A2_OLD),
        (sparse_attention(mode=0), A2_OLD, "attention_mode must be 2", None),
        (sparse_attention(heads=96), A2_OLD, "64 heads, or 128", None),
        (sinks(), P_NEW, "not built", A2_OLD),
        (sinks(size=256), A2_OLD, "values of 64 or 128", None),
        (sinks(dtype=torch.float32), A2_OLD, "in bfloat16", None),
        (shifted(keys=3), A2_OLD, "pse_shift must be", None),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else str(value),
)
def test_a_rule_holds_on_its_own_cards(call, refused_on, reason, taken_on):
    op, args, kwargs = call
    arguments = rules.named_arguments(getattr(torch.ops.npu, op).default, args, kwargs)
    assert reason in rules.refusal(op, arguments, refused_on)
    assert taken_on is None or rules.refusal(op, arguments, taken_on) is None


def test_only_310p_lacks_index_fill():
    x, index = half(8), torch.arange(2, device="npu")
    if CHIP == "310P":
        with pytest.raises(SimulatorError, match=r"index_fill_ on 310P.*not built"):
            x.index_fill_(0, index, 0)
    else:
        assert not x.index_fill_(0, index, 0)[:2].any()


@pytest.mark.parametrize(
    ("call", "chips"),
    [
        (lambda x: x >> 1, "A2 A3 310P"),
        (lambda x: x.int().cumsum(0), "A2 A3 310P"),
        (lambda x: x.cumsum(0, dtype=torch.int32), ""),
        (lambda x: x & 1, "310P"),
        (lambda x: x.int().argmax(), "310P"),
        (lambda x: x.float().index_put_((x,), x.float()), "310P"),
    ],
)
def test_an_op_on_the_ai_cpu_is_counted(call, chips):
    totals = simulator._machines[0].counts.totals
    before = totals[AI_CPU]
    call(torch.arange(4, device="npu"))
    assert totals[AI_CPU] - before == (CHIP in chips.split())


@not_310p
def test_the_old_filter_takes_no_k_above_1024(monkeypatch):
    monkeypatch.setattr(simulator._machines[0], "card", A2_OLD)
    with pytest.raises(SimulatorError, match="k must be 1 to 1024"):
        torch_npu.npu_top_k_top_p(half(1, 2000), None, torch.tensor([2000]).int().npu()).cpu()
