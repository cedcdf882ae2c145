"""The all-to-all kernels at real models' sizes and numbers of ranks, against CANN's rules."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from dlpatch.kernels import contracts as ops
from dlpatch.vendors.ascend.kernels.exchange import NpuDispatch
from dlpatch.vendors.ascend.simulator import rules

from ..legality import as_card, every_card, meta, on_card

DEEPSEEK = ops.ExchangeSpec(dtype=torch.bfloat16, experts=256, hidden_size=7168, top_k=8, ranks=16)
# With redundant experts, then Kimi-K2, Qwen3.5, Qwen3-MoE, gpt-oss and Mixtral.
SIZES = [(256, 7168, 8), (288, 7168, 8), (384, 7168, 8), (512, 4096, 10), (128, 2048, 8), (32, 2880, 4)]
SIZES.append((8, 4096, 2))


def received(x, expert_ids, ep_world_size, moe_expert_num, global_bs, tp_world_size, **others):
    held = moe_expert_num // ep_world_size
    rows = global_bs * min(held, expert_ids.shape[1])
    integers = [meta(size, dtype=torch.int32) for size in (128 * rows, moe_expert_num, tp_world_size)]
    scales, counts = meta(rows, dtype=torch.float32), meta(held, dtype=torch.int64)
    return x.new_empty(rows, x.shape[1]), scales, integers[0], counts, *integers[1:], scales


RESULTS = {
    "npu_moe_distribute_dispatch_v2": received,
    "npu_moe_distribute_combine_v2": lambda expand_x, expert_ids, **_: expand_x[: len(expert_ids)].clone(),
}


@every_card
def test_every_call_is_legal(chip, cann, monkeypatch):
    served = set()
    for (experts, hidden, k), ranks, buffer in product(SIZES, (2, 8, 16, 32, 288), ("200", "1024")):
        monkeypatch.setenv("HCCL_BUFFSIZE", buffer)
        spec = replace(DEEPSEEK, experts=experts, hidden_size=hidden, top_k=k, ranks=ranks)
        with on_card(chip, cann, **RESULTS) as card:
            dispatch, combine = card.build(ops.Dispatch, spec), card.build(ops.Combine, spec)
            assert (dispatch is None) == (combine is None)
            for tokens in (0, dispatch.max_tokens) if dispatch else ():
                peers = ops.Peers(1, [dispatch.max_tokens, tokens] + [1] * (ranks - 2), link="own")
                routing = meta(tokens, k, dtype=torch.float32), meta(tokens, k, dtype=torch.int32)
                got = dispatch(meta(tokens, hidden, dtype=spec.dtype), *routing, peers)
                assert combine(got.rows, *routing, peers, got.route).shape == (tokens, hidden)
                assert not card.fallbacks
                served.add(ranks)
    assert served == {"A2": {16, 32}, "A3": {2, 8, 16, 32, 288}, "310P": set()}[chip]


@pytest.mark.parametrize(
    ("chip", "changes", "reason"),
    [
        ("A2", {"ranks": 8}, "256 ranks on A2, not 8"),
        ("A2", {"experts": 512}, "24 on a rank"),
        ("A3", {"hidden_size": 512}, "1024 to 8192"),
        ("A3", {"divided": False}, "whole experts"),
        ("A3", {"repeats": True}, "an expert twice"),
        ("A3", {"weights_inputs": True}, "inputs are weighted"),
    ],
)
def test_the_reason_for_gathering_is_named(chip, changes, reason):
    with as_card(chip, "8.5"):
        assert reason in NpuDispatch.unsupported(replace(DEEPSEEK, **changes))


@pytest.mark.parametrize(("chip", "most"), [("A2", 56), ("A3", 26)])
def test_the_default_buffer_is_used_to_its_end(chip, most, monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    call = {"x": meta(1, 7168, dtype=torch.bfloat16), "expert_ids": meta(1, 8, dtype=torch.int32)}
    call |= {"group_ep": "own", "ep_world_size": 16, "ep_rank_id": 0, "moe_expert_num": 256, "comm_alg": ""}
    with as_card(chip, "8.5") as card:
        assert NpuDispatch(DEEPSEEK, None).max_tokens == most
    refusal = rules.refusal("npu_moe_distribute_dispatch_v2", call | {"global_bs": 16 * (most + 1)}, card)
    assert "HCCL_BUFFSIZE" in refusal
