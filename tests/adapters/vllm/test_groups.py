"""The plan of cache groups at real models' sizes, and the columns of recurrent states."""

import random

import pytest

from dlpatch.engines.vllm.groups.plan import Kind, block_bytes, plan_groups
from dlpatch.engines.vllm.groups.states import StateColumns


def kind(name, count, sizes, **more):
    return Kind({f"{name}.{index}": sizes for index in range(count)}, **more)


def delta(count, heads):
    return kind("state", count, (3 * 2 * 128 * (32 + heads), heads * 128 * 128 * 4), slots=2)


MODELS = {
    "Qwen3-Next": [kind("full", 12, (1024, 1024)), delta(36, 32)],
    "Qwen3.5-27B": [kind("full", 16, (2048, 2048)), delta(48, 48)],
    "Kimi-Linear": [kind("full", 7, (1024, 128)), delta(20, 32)],
    "gpt-oss": [kind("full", 18, (1024, 1024)), kind("window", 18, (1024, 1024), window=128)],
    "Gemma 3": [kind("full", 10, (4096, 4096)), kind("window", 52, (4096, 4096), window=1024)],
    "Gemma 4": [kind("full", 10, (4096, 4096)), kind("window", 50, (8192, 8192), window=1024)],
    "DeepSeek-V3.2": [Kind(kind("latent", 61, (1024, 128)).layers | kind("index", 61, (256,)).layers)],
}


@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize("model", MODELS)
def test_a_long_sequence_takes_little_more_than_it_must(model, block_size):
    kinds, context = MODELS[model], 32768
    shares = plan_groups(kinds, block_size, context)
    groups = [(k, names, s.block_size) for k, s in zip(kinds, shares, strict=True) for names in s.groups]
    assert sorted(n for _, names, _ in groups for n in names) == sorted(n for k in kinds for n in k.layers)
    assert all(size % block_size == 0 for *_, size in groups)
    taken = sum(k.blocks(context, size) for k, _, size in groups) * block_bytes(
        k.rows(n, size) for k, n, size in groups
    )
    least = sum(sum(k.rows(k.layers, 1)) * k.blocks(context, 1) for k in kinds)
    assert least <= taken < 1.3 * least


@pytest.mark.parametrize("block_size", [None, 4, 16])
def test_each_row_reads_the_state_of_its_own_past_and_blocks_keep_theirs(block_size):
    draw, drafts = random.Random(0), 3
    for _ in range(200):
        columns, length, held = StateColumns(block_size), 0, {0: 0}
        columns.begin(0, 0)
        for _ in range(30):
            is_prefill = length < 20
            new = draw.randint(1, 9 if is_prefill else 1 + drafts)
            if is_prefill and block_size:
                new = min(new, block_size - length % block_size)
            is_whole = new == 1 or new > 1 + drafts or not length
            reads, writes = (
                columns.whole(0, length, new)
                if is_whole
                else columns.chain(0, length, new, 0 if is_prefill else new - 1)
            )
            base = (length + new - 1) // block_size if block_size else 0
            assert len(set(writes)) == len(writes) and max(writes) <= base + drafts
            before = length
            for read, write in zip(reads, writes, strict=True):
                assert not before or held[read] == before
                held[write] = before = before + (new if is_whole else 1)
            length += new if is_prefill else draw.randint(1, new)
            assert not is_prefill or held[base] == length
            for block in range(length // block_size if block_size else 0):
                assert held[block] == (block + 1) * block_size
