"""The overlap scheduler is on by default, and changes no answer."""

import pytest

from tests.engines.guarantees import test_scaled_rotary
from tests.engines.guarantees.fuzzing.overflow import OVERFLOWING, overflowing_checkpoint
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Options, Sampling, is_before
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.starts import MAIN, on
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.driver import sampling_params
from tests.engines.sglang_tests.rig.patch_list import without

from_1_0 = pytest.mark.skipif(is_before("sglang", "1"), reason="The patch is for later releases.")


def steps_beyond_the_end(engine):
    """A step is launched before the host sees that the last one has ended the answer."""
    prompt = random_prompt(9, "overlapped")
    (whole,) = engine.complete(prompt, Sampling(12))
    with engine.observed.watch() as steps:
        (cut,) = engine.complete(prompt, Sampling(40, stop_token_ids=[whole.tokens[5]]))
    assert cut.finish_reason == "stop" and cut.tokens == whole.tokens[: len(cut.tokens)]
    return len(steps) - len(cut.tokens)


@on([MAIN])
def test_it_is_on_by_default(engine):
    assert steps_beyond_the_end(engine) == 1


@pytest.mark.long
def test_it_can_be_switched_off(target):
    given = {"disable_overlap_schedule": True}
    options = situations.small_options(target, "llama", target.dtypes[0], engine_arguments=given)
    with target.offline(options) as engine:
        assert steps_beyond_the_end(engine) == 0
        situations.batched(engine)


def failure_of(engine, prompt, params):
    try:
        return str(engine.generate(input_ids=prompt, sampling_params=params))
    except ValueError as error:
        return str(error)


def assert_fails(engine, prompt, **options):
    message = engine.run(failure_of, prompt, sampling_params(Sampling(**options)))
    assert "bfloat16" in message, message


def while_decoding(engine):
    assert_fails(engine, random_prompt(5, "decoding"), logit_bias={OVERFLOWING: 100})


def with_a_grammar(engine):
    assert_fails(engine, random_prompt(5, "grammar"), regex="!{20}")


def in_a_chunk(engine):
    shared = random_prompt(70, "shared")
    assert_fails(engine, [*shared, OVERFLOWING, *random_prompt(200, "tail")])
    answers = situations.answer(engine, [shared + random_prompt(4, "after")], [4], 3)
    compare.assert_all_greedy(engine.model, answers, "float16")


def overflowing(target, **environment):
    sizes = {"chunk_tokens": 128, "cache_tokens": 1024, "max_length": 512, "max_batch": 16}
    return target.offline(Options(overflowing_checkpoint(), "float16", environment=environment, **sizes))


@pytest.mark.long
def test_a_request_fails_alone_while_the_next_step_is_under_way(target):
    with overflowing(target) as engine:
        for check in (while_decoding, with_a_grammar, in_a_chunk):
            check(engine)


@pytest.mark.long
@pytest.mark.on_host
@pytest.mark.parametrize(
    ("patch", "check", "error"),
    [
        ("relay_real_tokens", while_decoding, "index out of range"),
        pytest.param("fail_before_grammar", with_a_grammar, "Tokens not accepted", marks=from_1_0),
        pytest.param("fail_before_caching", in_a_chunk, "are not finite", marks=from_1_0),
    ],
)
def test_without_the_patch_a_failure_spreads(target, patch, check, error):
    with (
        pytest.raises((AssertionError, EngineError), match=error),
        overflowing(target, **without(patch)) as engine,
    ):
        check(engine)


@pytest.mark.long
@pytest.mark.on_host
def test_without_the_patch_long_rope_switches_too_late(target):
    patch = "settle_before_scheduling" if is_before("sglang", "1") else "settle_at_rope_switch"
    assert test_scaled_rotary.wrong_lengths(target, "longrope", **without(patch))


@pytest.mark.long
@pytest.mark.simulator
def test_the_scheduler_writes_no_table_before_the_step_has_read_it(target):
    def answer(**variables):
        variables["DLPATCH_PACKS"] = f"{__package__}.rewriting_pack"
        options = situations.small_options(target, "llama", target.dtypes[0], environment=variables)
        with target.offline(options) as engine:
            situations.alone(engine)

    answer()
    with pytest.raises(AssertionError):
        answer(**without("one_stream"))
