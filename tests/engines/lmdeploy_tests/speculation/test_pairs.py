"""Speculation for each family that lmdeploy has a drafter for, and beside its other features."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engines.harness.checks import compare, situations, waits
from tests.engines.harness.models.drafters import hybrid_mtp, mtp, separate
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import before
from tests.engines.lmdeploy_tests.speculation import models
from tests.engines.lmdeploy_tests.speculation.spelling import counted, with_drafter
from tests.engines.suite import quantised
from tests.engines.suite.features.speculation import Drafting, started
from tests.engines.survey import pairs
from tests.engines.survey.models import has_towers

pytestmark = [pytest.mark.long, pytest.mark.needs("speculative_decoding")]

PROMPTS = [random_prompt(length, "families") for length in (1, 20, 150)]
REQUESTS = [Request(prompt, Sampling(40, logprobs=3)) for prompt in PROMPTS]
OWN_TABLE = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)")
since_0_18 = pytest.mark.skipif(before("0.18"), reason="It needs lmdeploy 0.18.")


def assert_some_drafts_are_accepted(counts):
    assert 0.15 * counts.steps < counts.accepted[0] and counts.accepted[-1] < counts.steps, counts


def assert_surveyed(plain, prompts, answers):
    for prompt, (answer,) in zip(prompts, answers, strict=True):
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_best(plain.folder, compare.shortfall(expected, answer.tokens), "float32")
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")


def surveyed_options(plain, drafting, **changes):
    arguments = pairs.TEXT_ONLY["lmdeploy"] if has_towers(plain.config) else {}
    return Options(drafting, "float32", engine_arguments=dict(arguments), **pairs.SIZES | changes)


@pytest.mark.dtype("float32")
@pytest.mark.parametrize(
    ("architecture", "method", "fields"),
    [
        ("Glm4MoeForCausalLM", "deepseek_mtp", {}),
        ("Glm4MoeLiteForCausalLM", "deepseek_mtp", {}),
        ("HYV3ForCausalLM", "hy3_mtp", {}),
        pytest.param("DeepseekV32ForCausalLM", "deepseek_mtp", {}, marks=since_0_18),
        pytest.param("GlmMoeDsaForCausalLM", "deepseek_mtp", {}, marks=since_0_18),
        pytest.param(
            "GlmMoeDsaForCausalLM", "deepseek_mtp", {"index_share_for_mtp_iteration": True}, marks=since_0_18
        ),
    ],
)
def test_each_familys_mtp_module_drafts(target, tmp_path, architecture, method, fields):
    plain, drafting = mtp.checkpoints(architecture, 1, tmp_path)
    if architecture == "GlmMoeDsaForCausalLM":
        from safetensors.torch import load_file, save_file

        # lmdeploy's module of this family has no tables of its own.
        weights = load_file(file := Path(drafting, "model.safetensors"))
        save_file({name: x for name, x in weights.items() if not OWN_TABLE.search(name)}, file)
    config = Path(drafting, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with target.offline(with_drafter(surveyed_options(plain, drafting), method, 2)) as engine:
        answers, counts = counted(engine, REQUESTS)
    assert_surveyed(plain, PROMPTS, answers)
    assert_some_drafts_are_accepted(counts)


@since_0_18
@pytest.mark.dtype("float32")
@pytest.mark.parametrize(
    ("architecture", "drafts"),
    [("Qwen3_5ForConditionalGeneration", 3), ("Qwen3_5MoeForConditionalGeneration", 1)],
)
def test_a_recurrent_state_goes_on_from_the_last_accepted_draft(target, tmp_path, architecture, drafts):
    plain, drafting = hybrid_mtp.checkpoints(architecture, tmp_path)
    options = surveyed_options(plain, drafting, cache_tokens=4096, prefix_caching=True, max_length=512)
    shared = random_prompt(290, "prefix")
    later = [shared + random_prompt(length, "later") for length in (9, 20, 3)]
    with target.offline(with_drafter(options, "qwen3_5_mtp", drafts)) as engine:
        answers, counts = counted(engine, REQUESTS)
        with engine.observed.watch() as steps:
            answers += [engine.complete(prompt, Sampling(12, logprobs=3)) for prompt in later]
        assert not target.decodes_in_graphs or engine.observed.read("graph_steps")
    assert_surveyed(plain, PROMPTS + later, answers)
    assert_some_drafts_are_accepted(counts)
    assert sum(part.new for step in steps for part in step if part.new > 1) < 5 * len(shared), "no prefix hit"


@since_0_18
def test_dflash_may_mix_causal_layers_with_the_others(target):
    options = situations.small_options(target, "qwen3", target.dtypes[0], prefix_caching=False)
    options = with_drafter(
        replace(options, model=separate.predictable()), "dflash", 2, models.dflash(window=32)
    )
    with target.offline(options) as engine:
        answers, counts = counted(engine, REQUESTS)
        compare.assert_all_greedy(
            engine.model, zip(PROMPTS, (a for (a,) in answers), strict=True), engine.dtype
        )
    assert counts.accepted[1] > 0.25 * counts.steps


@pytest.mark.parametrize("name", ["modelslim_deepseek", "fp8_deepseek"])
def test_a_quantised_layer_drafts_for_a_quantised_model(target, name):
    with target.offline(with_drafter(quantised.options_for(target, name), "deepseek_mtp", 2)) as engine:
        quantised.assert_answers(engine, name)
        assert_some_drafts_are_accepted(counted(engine, REQUESTS)[1])


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_two_ranks_draft_together_or_on_the_first(target, method):
    engine = started(target, Drafting(method, 2), ranks=2)
    answers, counts = counted(engine, REQUESTS)
    compare.assert_all_greedy(
        engine.model, list(zip(PROMPTS, (a for (a,) in answers), strict=True)), engine.dtype
    )
    assert_some_drafts_are_accepted(counts)


@pytest.mark.parametrize("start", [Drafting("eagle3", 3)], ids=str)
def test_every_pass_is_a_graph_and_a_step_waits_once_more_for_its_lengths(target, start):
    engine, requests = started(target, start), [Request(random_prompt(9, "waits"), Sampling(60))]
    # Every graph is captured by now, and capturing waits.
    engine.generate(requests)
    known, found = len(engine.observed.read("graph_steps")), []
    places = waits.during(engine.observed, lambda: found.append(counted(engine, requests)[1].steps))
    if target.decodes_in_graphs:
        assert len(engine.observed.read("graph_steps")) - known >= found[0] * (1 + start.depth)
    if target.simulate:
        assert found[0] < places.total() <= 2 * (found[0] + 3), places
