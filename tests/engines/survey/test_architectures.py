"""`--survey` runs every pair. Without it, a few that are known to be right run on the newest release."""

import re

import pytest

from tests.engines.survey import outcomes
from tests.engines.survey.needed import NEEDED
from tests.engines.survey.pairs import run, survey
from tests.engines.survey.registries import shared_architectures
from tools.survey import read_record

# Families that the rest of the suite lacks.
SAMPLE = {
    "lmdeploy": ["Gemma2ForCausalLM", "Qwen2MoeForCausalLM"],
    "vllm": ["Gemma2ForCausalLM", "GraniteMoeForCausalLM"],
    "sglang": ["Gemma2ForCausalLM", "GraniteMoeForCausalLM"],
}


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    engine = option("engine")
    if metafunc.function is test_right_or_refused:
        metafunc.parametrize("architecture", shared_architectures(engine) if option("survey") else ["none"])
    elif metafunc.function is test_a_pair_needs_its_patch:
        metafunc.parametrize("patch", NEEDED[engine])
    elif metafunc.function is test_still_right:
        # A slice of the long tests also draws on the other pairs that are recorded as right.
        results = read_record().get(engine, {}).get("results", {}) if option("slice") else {}
        others = [name for name, (kind, _) in results.items() if kind == outcomes.RIGHT]
        long = [pytest.param(name, marks=pytest.mark.long) for name in others if name not in SAMPLE[engine]]
        metafunc.parametrize("architecture", [*SAMPLE[engine], *long])


def report(outcome):
    return f"{outcome.kind}: {outcome.detail}\n\n{outcome.output[-6000:]}"


@pytest.mark.survey
def test_right_or_refused(target, architecture):
    outcome = survey(target, architecture)
    if outcome.kind not in outcomes.ALLOWED:
        pytest.fail(report(outcome), pytrace=False)


@pytest.mark.survey
@pytest.mark.newest
@pytest.mark.on_host
def test_a_pair_needs_its_patch(target, patch):
    need = NEEDED[target.engine][patch]
    if need.changes or need.arguments:
        outcome = run(target, need.architecture, {}, need.arguments, **need.changes)
        assert outcome.kind == outcomes.RIGHT, report(outcome)
    without = {"DLPATCH_DISABLE": f"{target.engine}.{patch}"}
    outcome = run(target, need.architecture, without, need.arguments, **need.changes)
    assert re.search(need.without, f"{outcome.kind}: {outcome.detail}"), report(outcome)


@pytest.mark.newest
@pytest.mark.on_host
def test_still_right(target, architecture):
    outcome = survey(target, architecture)
    assert outcome.kind == outcomes.RIGHT, report(outcome)
