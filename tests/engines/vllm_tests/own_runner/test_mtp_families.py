"""MTP for each family that has it, and with several modules."""

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.models.drafters.mtp import NAMES, checkpoints
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import has_towers
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]

PROMPTS = [random_prompt(length, "families") for length in (1, 20, 150)]


@pytest.mark.parametrize(
    ("architecture", "modules", "drafts"),
    [*((name, 1, 2) for name in NAMES), ("DeepseekV3ForCausalLM", 3, 3), ("Glm4MoeForCausalLM", 2, 4)],
)
def test_drafts_are_accepted_and_the_tokens_are_the_models_own(
    target, tmp_path, architecture, modules, drafts
):
    plain, drafting = checkpoints(architecture, modules, tmp_path)
    arguments = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": drafts},
        "disable_log_stats": False,
    }
    arguments |= pairs.TEXT_ONLY["vllm"] if has_towers(plain.config) else {}
    options = Options(drafting, "float32", engine_arguments=arguments, environment=IN_PROCESS, **pairs.SIZES)
    with target.offline(options) as engine:
        answers = engine.generate([Request(prompt, Sampling(40, logprobs=3)) for prompt in PROMPTS])
        counters = engine.run(in_engine.counters)
    for prompt, (answer,) in zip(PROMPTS, answers, strict=True):
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_best(plain.folder, compare.shortfall(expected, answer.tokens), "float32")
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.15 * drafted < accepted < drafted
