"""MTP beside recurrent layers."""

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.models.drafters.hybrid_mtp import checkpoints
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import has_towers
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest]

PROMPTS = [random_prompt(length, "hybrid drafts") for length in (1, 20, 150)]


@pytest.mark.dtype("float32")
@pytest.mark.parametrize(
    ("architecture", "drafts", "caches"),
    [
        ("Qwen3NextForCausalLM", 2, False),
        ("Qwen3_5ForConditionalGeneration", 3, True),
        ("Qwen3_5MoeForConditionalGeneration", 1, False),
        ("NemotronHForCausalLM", 3, True),
    ],
)
def test_accepted_and_rejected_drafts_leave_the_models_own_answers(
    target, tmp_path, architecture, drafts, caches
):
    plain, drafting = checkpoints(architecture, tmp_path)
    arguments = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": drafts},
        "disable_log_stats": False,
    }
    arguments |= pairs.TEXT_ONLY["vllm"] if has_towers(plain.config) else {}
    sizes = pairs.SIZES | {"cache_tokens": 4096, "prefix_caching": caches}
    options = Options(drafting, "float32", engine_arguments=arguments, environment=IN_PROCESS, **sizes)
    with target.offline(options) as engine:
        answers = engine.generate([Request(prompt, Sampling(40, logprobs=3)) for prompt in PROMPTS])
        counters = engine.run(in_engine.counters)
    for prompt, (answer,) in zip(PROMPTS, answers, strict=True):
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_best(plain.folder, compare.shortfall(expected, answer.tokens), "float32")
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.1 * drafted < accepted < drafted


@pytest.mark.on_host
def test_nemotrons_drafter_keeps_the_checkpoints_dtype_without(target, tmp_path):
    _, drafting = checkpoints("NemotronHForCausalLM", tmp_path)
    arguments = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    environment = IN_PROCESS | {"DLPATCH_DISABLE": "vllm.nemotron_drafter_dtype"}
    options = Options(drafting, "float32", engine_arguments=arguments, environment=environment, **pairs.SIZES)
    with pytest.raises(EngineError, match="must be float32, not bfloat16"), target.offline(options):
        pass
