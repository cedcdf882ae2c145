"""Every tensor of a checkpoint is used or refused, and every parameter is loaded.

Each engine's own tests of its patches have a part of this for `make test`.
"""

import re
from dataclasses import replace

import pytest

from tests.engines.guarantees.weights import checkpoints
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.running.processes import EngineError

pytestmark = pytest.mark.long

ATTENTION = "model.layers.1.self_attn"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"
# By fault: the checkpoint, and what the refusal says. Engines word a tensor without a place in two ways.
FAULTS = {
    "no head": (lambda: checkpoints.without("qwen3", "lm_head.weight"), r"no values .*: lm_head\.weight\."),
    "no keys": (
        lambda: checkpoints.without("qwen3", f"{ATTENTION}.k_proj.weight"),
        rf"no values .*: {ATTENTION}\.qkv_proj\.weight\[512:768\]\.",
    ),
    "no expert": (
        lambda: checkpoints.without("qwen3_moe", EXPERT),
        r"no values .*layers\.1\.mlp\.\S+\[5\]\.",
    ),
    "no quantised values": (
        lambda: checkpoints.without("awq", f"{ATTENTION}.v_proj.qweight"),
        rf"{ATTENTION}\.v_proj in .* has no tensor qweight",
    ),
    "a norm's bias": (
        lambda: checkpoints.with_extra("model.layers.0.input_layernorm.bias", 256),
        r"(does not use|has no place for) .* model\.layers\.0\.input_layernorm\.bias",
    ),
    "a config for a narrower model": (
        lambda: checkpoints.without("qwen3", intermediate_size=256),
        r"(are larger than|has no place for) .*mlp\.down_proj\.weight of shape \[256, 512\]",
    ),
}


def options_for(target, model, dtype=None, **changes):
    return replace(
        situations.small_options(target, "qwen3", dtype or target.dtypes[0], **changes), model=model
    )


def assert_answers_as(target, options, twin, tolerance=None):
    with target.offline(options) as engine:
        answers = situations.answer(engine, [checkpoints.PROMPT], [12], logprobs=3)
        compare.assert_all_greedy(twin, answers, tolerance or engine.dtype)


def assert_refused(target, options, message):
    with pytest.raises(EngineError) as failure, target.offline(options):
        pass
    assert re.search(f"(Unsupported|Checkpoint)Error: .*{message}", str(failure.value)), failure.value


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(target, fault):
    make, message = FAULTS[fault]
    assert_refused(target, options_for(target, make(), "float16"), message)


@pytest.mark.needs("tensor_parallel")
def test_a_fault_that_only_one_rank_sees_ends_the_start(target):
    make, message = FAULTS["a norm's bias"]
    assert_refused(target, options_for(target, make(), ranks=2), message)


def test_an_unusual_checkpoint_answers_as_in_transformers(target):
    assert_answers_as(target, options_for(target, checkpoints.unusual()), checkpoint("qwen3"))


@pytest.mark.on_host
def test_a_head_of_its_own_is_found_in_a_bin_file(target, tmp_path):
    model = checkpoints.as_bin(checkpoints.own_head(), tmp_path / "model")
    assert_answers_as(target, options_for(target, model), checkpoint("qwen3"))


# A token's logit for itself is in the hundreds here, which 16 bits hold too coarsely.
@pytest.mark.on_host
def test_a_tied_checkpoint_may_repeat_its_embedding(target):
    options = options_for(target, checkpoints.tied(repeats_embedding=True))
    assert_answers_as(target, options, checkpoints.tied(repeats_embedding=False))


@pytest.mark.needs("modelslim")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_biases_of_a_smoothed_checkpoint_are_applied(target, ranks):
    options = options_for(target, checkpoints.smoothed(), "float16", ranks=ranks)
    assert_answers_as(target, options, options.model, "int8")
