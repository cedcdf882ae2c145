"""CANN's rules for attention, asked about single calls. This needs neither torch_npu nor any arithmetic."""

from itertools import accumulate

import pytest
import torch

from dlpatch.vendors.ascend import chips
from dlpatch.vendors.ascend.simulator import rules, settings

RELEASES = {"8.3": (8, 3), "8.5": (8, 5), "9": (9, 0)}
BAND = {"pre_tokens": 2147483647, "next_tokens": 2147483647}


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def fused(new, totals, *, heads=(8, 2), size=128, block=128, blocks=64, dtype=torch.bfloat16, mode=3):
    cache = meta(blocks, block, heads[1] * size, dtype=dtype)
    ropes = {"query_rope": meta(sum(new), heads[0], 64, dtype=dtype), "key_rope": cache[..., :64]}
    return "npu_fused_infer_attention_score", {
        "query": meta(sum(new), heads[0], size, dtype=dtype),
        "key": cache,
        "value": cache,
        "input_layout": "TND",
        "num_heads": heads[0],
        "num_key_value_heads": heads[1],
        "actual_seq_lengths": list(accumulate(new)),
        "actual_seq_lengths_kv": totals,
        "block_table": meta(len(new), 64, dtype=torch.int32),
        "block_size": block,
        "sparse_mode": mode,
        "atten_mask": meta(2048, 2048, dtype=torch.bool),
        **BAND,
        **(ropes if size == 512 else {}),
    }


def in_a_graph(op, arguments):
    return op, arguments | {"workspace": meta(1)}


def with_log_sums(op, arguments):
    return op, arguments | {"softmax_lse_flag": True}


def prompt(queries, keys, masked=True):
    tensors = {"query": meta(1, queries, 4, 64), "key": meta(1, keys, 4, 64), "value": meta(1, keys, 4, 64)}
    mask = meta(queries, keys, dtype=torch.bool) if masked else None
    return "npu_prompt_flash_attention", tensors | BAND | {
        "atten_mask": mask,
        "num_heads": 4,
        "input_layout": "BSND",
    }


def decode(*, heads=(8, 2), size=128, sequences=2, width=4):
    cache = meta(8, 128, heads[1] * size)
    return "npu_incre_flash_attention", {
        "query": meta(sequences, 1, heads[0] * size),
        "key": cache,
        "value": cache,
        "input_layout": "BSH",
        "num_heads": heads[0],
        "num_key_value_heads": heads[1],
        "actual_seq_lengths": [5] * sequences,
        "block_table": meta(sequences, width, dtype=torch.int32),
        "block_size": 128,
        "inner_precise": 0,
    }


def int8_decode(queries=1, block=128, **changes):
    cache, scale = meta(8, block, 256, dtype=torch.int8), meta(1, 256)
    op, arguments = fused([1], [9], block=block, mode=0)
    arguments |= {"query": meta(1, queries, 1024), "key": cache, "value": cache, "input_layout": "BSH"}
    scales = {"key_antiquant_scale": scale, "value_antiquant_scale": scale}
    return op, arguments | scales | {"atten_mask": None, "actual_seq_lengths": None} | changes


def int8_latent(**changes):
    cache, scale = meta(8, 1, 16, 128, 32, dtype=torch.int8), meta(1, dtype=torch.float32)
    return "npu_fused_infer_attention_score_v2", {
        "query": meta(2, 1, 16, 512, dtype=torch.int8),
        "key": cache,
        "value": cache,
        "query_rope": meta(2, 1, 16, 64, dtype=torch.bfloat16),
        "key_rope": meta(8, 1, 4, 128, 16, dtype=torch.bfloat16),
        "dequant_scale_query": meta(2, 1, 16, dtype=torch.float32),
        "dequant_scale_key": scale,
        "dequant_scale_value": scale,
        "query_quant_mode": 3,
        "input_layout": "BSND",
        "num_query_heads": 16,
        "num_key_value_heads": 1,
        "actual_seq_kvlen": [5, 200],
        "block_table": meta(2, 2, dtype=torch.int32),
        "block_size": 128,
        **changes,
    }


@pytest.mark.parametrize(
    ("call", "refused_by", "words"),
    [
        (int8_decode(), "", ""),
        (int8_decode(queries=20), "8.3 8.5 9", "in decode only"),
        (int8_decode(block=16), "8.3 8.5 9", "32 * n"),
        (int8_decode(value_antiquant_scale=None), "8.3 8.5 9", "needs scales"),
        (int8_decode(key_antiquant_scale=meta(1, 256, dtype=torch.float32)), "8.3 8.5 9", "query's dtype"),
        (int8_latent(), "", ""),
        (int8_latent(query_rope=meta(2, 1, 16, 64)), "8.3 8.5 9", "in bfloat16"),
        (int8_latent(key=meta(8, 128, 512, dtype=torch.int8)), "8.3 8.5 9", "in NZ"),
        (int8_latent(dequant_offset_key=meta(1)), "8.3 8.5 9", "no offsets"),
        (fused([3], [9]), "", ""),
        (fused([3], [9], size=64, mode=4), "", ""),
        (fused([3], [9], dtype=torch.float16), "8.3", "bfloat16 only"),
        (in_a_graph(*fused([1], [9])), "8.3", "workspace of a graph"),
        (fused([3], [9], size=256), "8.3", "head sizes of 64, 128 or 192"),
        (fused([3], [9], size=256, mode=4), "8.3 8.5", "head sizes of 64, 128 or 192"),
        (fused([3], [9], size=256, block=256), "8.3 8.5 9", "head sizes of 64, 128 or 192"),
        (fused([3], [9], size=96, heads=(8, 8)), "8.3 8.5 9", "head sizes of 64, 128 or 192"),
        (fused([3], [9], size=192), "8.3", "a key head for each head"),
        (fused([3], [9], block=16), "8.3", "128 * n"),
        (fused([1, 1], [5000, 5000]), "8.3", "more blocks than the cache has"),
        (fused([1], [9000], blocks=100), "8.3 8.5 9", "too narrow"),
        (fused([16], [20], size=512, heads=(16, 1)), "", ""),
        (with_log_sums(*fused([1], [20], size=512, heads=(16, 1))), "8.3", "no softmax_lse"),
        (fused([17], [20], size=512, heads=(16, 1)), "8.3", "at most 16 queries"),
        (fused([1], [20], size=512, heads=(16, 1), block=256), "8.3", "16 or 128"),
        (fused([1], [20], size=512, heads=(20, 1)), "8.3 8.5 9", "2**n heads"),
    ],
)
@pytest.mark.parametrize("chip", ["A2", "A3"])
def test_the_fused_op_under_each_release(chip, call, refused_by, words):
    reasons = {name: rules.refusal(*call, rules.Card(chip, release)) for name, release in RELEASES.items()}
    assert [name for name, reason in reasons.items() if reason] == refused_by.split(), reasons
    assert all(words in reason for reason in reasons.values() if reason), reasons


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (prompt(32, 32), None),
        (prompt(13, 200, masked=False), None),
        (prompt(13, 13), "a multiple of 16"),
        (prompt(32, 160), "as many queries as keys"),
        (prompt(16, 65537, masked=False), "65536 tokens"),
        (decode(heads=(32, 1), sequences=256, width=512), None),
        (decode(heads=(2, 2), size=256), None),
        (decode(size=256), "head sizes to 128"),
        (decode(heads=(48, 1)), "groups to 32"),
        (decode(sequences=257), "at most 256 sequences"),
        (decode(width=513), "the whole block table"),
        (fused([3], [9]), "not built for 310P"),
    ],
)
def test_what_only_310p_refuses(call, words):
    for release in RELEASES.values():
        assert rules.refusal(*call, rules.Card("A2", release)) is None
        reason = rules.refusal(*call, rules.Card("310P", release))
        assert reason is None if words is None else words in reason


def test_a_refusal_names_the_card_the_source_and_the_call():
    reason = rules.refusal(*prompt(13, 13), rules.Card("310P", (8, 5)))
    for part in ("310P with CANN 8.5", "prompt_flash_attention_tiling.cpp", "query=float16[1, 13, 4, 64]"):
        assert part in reason


@pytest.mark.parametrize(
    ("version", "release", "known"),
    [
        ("8.3.RC2", (8, 3), True),
        ("8.5.1", (8, 5), True),
        ("9.1.0-beta.1", (9, 1), True),
        ("9.2.0", (9, 1), True),
        *((unknown, (8, 3), False) for unknown in ("", "unknown", "8.2.RC1", "8.6.0", "10.0.0")),
    ],
)
def test_an_unknown_cann_gets_the_narrowest_limits(version, release, known):
    assert (chips.release_of(version), chips.is_known(version)) == (release, known)


def test_every_release_can_be_simulated():
    simulated = [
        settings.Settings("A2", cann=settings.cann_named(name)) for name in (" 8.3.rc1", "8.5", "9", "9.1")
    ]
    assert tuple(each.cann_release for each in simulated) == chips.RELEASES
