"""The rule that sizes every engine's cache, at the sizes of real models and machines."""

import copy
import logging
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dlpatch.engines.shared.resources.cache_size import (
    Demand,
    Memory,
    Wishes,
    activation_width,
    plan_cache,
    report_lowered_context,
)
from dlpatch.engines.shared.resources.defaults import as_default, is_default
from dlpatch.errors import UnsupportedError

GIB = 1 << 30
NOTHING = Wishes(context_option="length", insists_on_context=False, size_option="size")
CONTEXT = replace(NOTHING, insists_on_context=True)


def model(layers, cached_values, context, width, vocabulary, **changes):
    """Returns the demand of a 16-bit model that caches so many values for a token in each layer."""
    demand = Demand(
        context=context,
        block_size=16,
        block_bytes=16 * layers * cached_values * 2,
        reserved_blocks=1,
        step_tokens=8192,
        step_sequences=256,
        activation_width=width,
        vocabulary=vocabulary,
    )
    return replace(demand, **changes)


QWEN3_06B = model(28, 2048, 40960, 6144, 151936)
LLAMA_8B = model(32, 2048, 131072, 28672, 128256)
MISTRAL_7B = model(32, 2048, 32768, 28672, 32000, window=4096)
GEMMA_1B = model(26, 512, 32768, 13824, 262144)
DEEPSEEK_V3_ON_16 = model(61, 576, 163840, 57344, 129280)
MODELS = [QWEN3_06B, LLAMA_8B, MISTRAL_7B, GEMMA_1B, DEEPSEEK_V3_ON_16]


def host(free):
    return Memory(free=int(free * GIB), is_host=True, default_cache=int(min(2, free / 4) * GIB))


def card(free):
    return Memory(free=int(free * GIB), is_host=False)


def test_the_cache_leaves_room_for_the_graphs():
    sizes = [256, 128, 64, 32, 16, 8, 4, 2, 1]
    with_graphs = replace(LLAMA_8B, graph_sizes=sizes, graph_width=LLAMA_8B.vocabulary)
    logits_and_tables = sum(sizes) * (LLAMA_8B.vocabulary + LLAMA_8B.context // 16) * 4
    lost = gibibytes(plan_cache(card(45), LLAMA_8B, NOTHING), LLAMA_8B) - gibibytes(
        plan_cache(card(45), with_graphs, NOTHING), LLAMA_8B
    )
    assert logits_and_tables / GIB < lost < 1


def gibibytes(plan, demand):
    return plan.blocks * demand.block_bytes / GIB


@pytest.mark.parametrize(
    ("demand", "memory", "size", "context"),
    [
        (GEMMA_1B, host(500), 2, 32768),
        (QWEN3_06B, host(20), 4.38, 40960),
        (QWEN3_06B, host(3), 1.8, 16832),
        (LLAMA_8B, host(48), 16, 131072),
        (LLAMA_8B, host(7), 2.8, 22912),
        (LLAMA_8B, host(1), 0.21, 1696),
        (LLAMA_8B, card(48), 40.05, 131072),
        (LLAMA_8B, card(8), 4.05, 33152),
        (MISTRAL_7B, host(6), 1.5, 32768),
        (DEEPSEEK_V3_ON_16, card(20), 11.7, 163840),
    ],
)
def test_the_default_holds_one_context_or_lowers_it(demand, memory, size, context):
    plan = plan_cache(memory, demand, NOTHING)
    assert gibibytes(plan, demand) == pytest.approx(size, abs=0.01)
    assert plan.context == context


@pytest.mark.parametrize("demand", MODELS)
@pytest.mark.parametrize("machine", [host, card])
def test_a_model_starts_in_any_memory_and_never_takes_more_than_is_free(demand, machine):
    memories = [machine(0.125 * 1.5**step) for step in range(22)]
    plans = [plan_cache(memory, demand, NOTHING) for memory in memories]
    for memory, plan in zip(memories, plans, strict=True):
        assert plan.blocks * demand.block_bytes + demand.working_bytes(plan.blocks) < memory.free
        assert replace(demand, context=plan.context).blocks_for_context() <= plan.blocks
    contexts = [plan.context for plan in plans]
    assert contexts == sorted(contexts) and contexts[0] > 0 and contexts[-1] == demand.context


def test_logits_are_set_aside_for_sequences_and_not_for_tokens():
    """Those of 8,192 tokens would take 8 GiB in float32."""
    assert replace(GEMMA_1B, activation_width=1).working_bytes(10_000) == GIB


def test_a_request_table_counts_only_for_the_context_that_is_kept():
    demand = replace(QWEN3_06B, context=10_000_000, table_bytes=1024)
    assert 0.98 < plan_cache(host(8), demand, NOTHING).context / 53_000 < 1.02


def test_a_context_that_the_user_named_may_take_the_margin_and_is_refused_beyond_it():
    assert plan_cache(host(20), LLAMA_8B, NOTHING).context < 131072
    assert plan_cache(host(20), LLAMA_8B, CONTEXT).context == 131072
    with pytest.raises(
        UnsupportedError, match=r"19\.00 GiB .* `length` asks for 131072, which need 16\.00 GiB"
    ):
        plan_cache(host(19), LLAMA_8B, CONTEXT)


def test_a_size_that_the_user_named_is_kept_or_refused():
    assert plan_cache(host(20), QWEN3_06B, replace(NOTHING, blocks=10_000)).blocks == 10_000
    assert plan_cache(host(20), QWEN3_06B, replace(NOTHING, blocks=101)).context == 1600
    with pytest.raises(UnsupportedError, match=r"`size` asks for a cache of 17\.09 GiB .* only 16\.00 GiB"):
        plan_cache(host(16), QWEN3_06B, replace(NOTHING, blocks=10_000))
    with pytest.raises(UnsupportedError, match="context of 1600 tokens, but `length` asks for 40960"):
        plan_cache(host(20), QWEN3_06B, replace(CONTEXT, blocks=101))


@pytest.mark.parametrize(
    ("memory", "wishes", "remedy"),
    [(host(0), NOTHING, "free some memory"), (host(20), replace(NOTHING, blocks=0), "raise `size`")],
)
def test_no_room_for_a_request_is_an_error(memory, wishes, remedy):
    with pytest.raises(UnsupportedError, match=f"no request could run. To start, {remedy}"):
        plan_cache(memory, LLAMA_8B, wishes)


def test_only_a_lowered_context_is_reported(caplog):
    with caplog.at_level(logging.WARNING, "dlpatch"):
        report_lowered_context(4096, 4096, "size")
        report_lowered_context(4096, 1024, "size")
    (message,) = caplog.messages
    assert "4096 tokens to 1024" in message and "`size`" in message


LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
QWEN3_MOE = {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768}
LATENT = {"hidden_size": 7168, "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.mark.parametrize(
    ("config", "ranks", "width"),
    [
        (LLAMA, 1, 28672),
        (LLAMA, 2, 14336),
        (LLAMA, 8, 4096),
        (LLAMA | {"intermediate_size": [8192, 16384]}, 1, 32768),
        (QWEN3_MOE | {"num_experts_per_tok": 8}, 1, 16384),
        (LATENT | {"intermediate_size": 18432}, 1, 73728),
        ({"hidden_size": 768, "num_attention_heads": 12}, 1, 6144),
    ],
)
def test_the_widest_activation(config, ranks, width):
    assert activation_width(SimpleNamespace(**config), ranks) == width


@pytest.mark.parametrize("number", [0.8, 2048])
def test_a_default_is_told_from_the_same_number_in_another_process(number):
    marked = pickle.loads(pickle.dumps(copy.deepcopy(as_default(number))))
    assert marked == number and isinstance(marked, type(number))
    assert is_default(marked) and is_default(None) and not is_default(number)
