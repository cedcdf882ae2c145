"""What only SGLang does with recurrent states: its snapshots, its aborts, and the size of its pool."""

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Options
from tests.engines.harness.text import random_prompt
from tests.engines.survey.models import tiny_checkpoint

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]


def started(target, family="qwen3_5", **changes):
    return target.offline(situations.small_options(target, family, "float32", **changes))


def cached_tokens(engine, prompt):
    return situations.prefills(situations.generate(engine, [prompt], [6]))[0].cached


def continue_after_whole_chunks(engine):
    prompt = random_prompt(128, "whole")
    situations.answer(engine, [prompt], [2])
    assert cached_tokens(engine, prompt + random_prompt(5, "more")) == 128


def test_a_snapshot_inside_a_prompt_at_its_end_and_in_an_answer(target):
    with started(target) as engine:
        continue_after_whole_chunks(engine)
        # The part after the snapshot is a single token, and other rows come before and after it.
        prompts = [random_prompt(length, "inside") for length in (9, 65, 30)]
        situations.generate(engine, prompts, [3] * 3)
        assert cached_tokens(engine, prompts[1] + random_prompt(4, "more")) == 64
        ((prompt, turn),) = situations.answer(engine, [random_prompt(250, "turn")], [12])
        assert cached_tokens(engine, prompt + turn.tokens + random_prompt(3, "next")) == 256


def test_without_snapshot_after_step_a_prefix_gives_wrong_tokens(target):
    without = started(target, environment={"DLPATCH_DISABLE": "sglang.snapshot_after_step"})
    with without as engine, pytest.raises(AssertionError, match="not transformers"):
        continue_after_whole_chunks(engine)


def abort_in_mid_answer(engine, prompt):
    async def run():
        stream = await engine.async_generate(
            input_ids=prompt,
            sampling_params={"max_new_tokens": 400, "ignore_eos": True},
            stream=True,
            rid="gone",
        )
        async for chunk in stream:
            engine.tokenizer_manager.abort_request("gone")
            reason = chunk["meta_info"]["finish_reason"]
        return reason["type"]

    return engine.loop.run_until_complete(run())


def test_the_only_slot_is_clean_after_an_abort(target):
    with started(target, prefix_caching=False, max_batch=1) as engine:
        assert engine.run(abort_in_mid_answer, random_prompt(30, "aborted")) == "abort"
        for length in (1, 20):
            situations.generate(engine, [random_prompt(length, "after")], [8])


def running_requests(engine):
    return engine.get_server_info()["internal_states"][0]["effective_max_running_requests_per_dp"]


def test_the_states_take_their_share_of_the_memory_and_limit_the_requests(target):
    # A slot is three layers of 32 x 128 x 128 floats, so 256 requests with snapshots would need 6 GiB.
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 32}
    model = tiny_checkpoint("Qwen3_5ForCausalLM", **heads).folder
    with target.offline(Options(model, "float32")) as engine:
        assert 1 < engine.run(running_requests) < 64
        situations.generate(engine, [random_prompt(70, "wide")], [4])


@pytest.mark.parametrize(
    "architecture",
    [
        *(f"{name}ForCausalLM" for name in ("Mamba", "Mamba2", "Zaya")),
        *(f"{name}ForConditionalGeneration" for name in ("Glm5Next", "Inkling", "Qwen4Exp")),
    ],
)
def test_other_families_in_chunks_and_from_a_snapshot(target, architecture):
    text_only = situations.TEXT_ONLY["sglang"] if "Conditional" in architecture else {}
    options = Options(
        # Some releases of transformers normalise all of Mamba2's groups together.
        tiny_checkpoint(architecture, **{"n_groups": 1} if "Mamba2" in architecture else {}).folder,
        "float32",
        chunk_tokens=256,
        cache_tokens=1024,
        max_batch=4,
        engine_arguments=dict(text_only),
    )
    with target.offline(options) as engine:
        situations.long_prefix(engine)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "deepseek_v32"])
def test_two_ranks(target, family):
    with started(target, family, ranks=2) as engine:
        answers = situations.answer(engine, [random_prompt(n, "ranks") for n in (150, 7)], [6, 6], logprobs=3)
        compare.assert_all_greedy(engine.model, answers, "float32")
