"""Every kind of cache and state moves, also between nodes whose ranks split it in other ways."""

from dataclasses import replace

import pytest

from tests.engines.guarantees.test_int8_cache import PRECISIONS, model_of
from tests.engines.harness.checks import compare
from tests.engines.harness.models.drafters.hybrid_mtp import checkpoints
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.disaggregation.nodes import DECODE, PREFILL, as_node, through_both
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.36")]
# Around the ends of blocks and chunks, and beyond every window and `index_topk`.
LENGTHS = (1, 2, 16, 17, 18, 128, 129, 130, 257, 400)
PROMPTS = [random_prompt(length, f"moved {length}") for length in LENGTHS]


def assert_moves(target, for_prefill, for_decode, precision=None):
    with (
        target.offline(as_node(for_prefill, PREFILL)) as prefill,
        target.offline(as_node(for_decode, DECODE)) as decode,
    ):
        answers = [
            pair for half in (PROMPTS[:8], PROMPTS[8:]) for pair in through_both(prefill, decode, half)
        ]
        # Both nodes now have a part of these in their prefix caches.
        longer = [PROMPTS[-1][:300] + random_prompt(60, "another end"), PROMPTS[-1]]
        answers += through_both(prefill, decode, longer)
        compare.assert_all_greedy(decode.model, answers, precision or decode.dtype)


def roomy(target, family, **changes):
    """A prefill node holds the blocks of a whole batch until the test has passed its offers on."""
    options = small(target, family, cache_tokens=None, **changes)
    return replace(options, engine_arguments=options.engine_arguments | {"num_gpu_blocks_override": 400})


@pytest.mark.parametrize(
    "family", ["qwen2", "deepseek_v32", "deepseek_v4", "gpt_oss", "gemma3n", "kimi_linear", "lfm2"]
)
def test_a_family_moves(target, family):
    options = roomy(target, family)
    if family == "deepseek_v4":
        options.engine_arguments["tokenizer_mode"] = "hf"
    assert_moves(target, options, options)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("qwen3_next", (2, 1)), ("qwen3_next", (1, 2)), ("nemotron_h", (2, 1)), ("deepseek_v3", (1, 2))],
    ids=str,
)
def test_nodes_with_different_ranks(target, family, ranks):
    prefill = roomy(target, family, ranks=ranks[0], prefix_caching=ranks[0] == 1)
    assert_moves(target, prefill, roomy(target, family, ranks=ranks[1]))


def test_a_prefill_node_with_pipeline_stages(target):
    prefill = roomy(target, "qwen2", engine_arguments={"pipeline_parallel_size": 2})
    assert_moves(target, prefill, roomy(target, "qwen2"))


@pytest.mark.needs("modelslim")
@pytest.mark.parametrize(("name", "dtype"), [("by_channel_in_one_layer", "float16"), ("latent", "bfloat16")])
def test_an_int8_cache_moves(target, name, dtype):
    options = replace(roomy(target, "qwen2"), model=model_of(name, dtype), dtype=dtype)
    assert_moves(target, replace(options, ranks=2), options, PRECISIONS[dtype])


@pytest.mark.dtype("float32")
def test_both_nodes_may_speculate_by_different_lengths(target, tmp_path):
    plain, drafting = checkpoints("Qwen3NextForCausalLM", tmp_path)

    def node(role, drafts):
        speculation = {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts}}
        options = roomy(target, "qwen3_next", engine_arguments=speculation)
        return target.offline(as_node(replace(options, model=drafting), role))

    with node(PREFILL, 1) as prefill, node(DECODE, 3) as decode:
        answers = through_both(prefill, decode, PROMPTS, longest_row=4)
    for prompt, answer in answers:
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")
