"""The patches for attention that no pair of the survey needs."""

import pytest

from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import sparse
from tests.engines.harness.models.quantised.gpt_oss import gpt_oss_mxfp4
from tests.engines.harness.protocol import Options, Request
from tests.engines.harness.running.processes import EngineError
from tests.engines.survey import pairs
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]


def answer_without(target, patch, model, **arguments):
    environment = IN_PROCESS | {"DLPATCH_DISABLE": f"vllm.{patch}"}
    options = Options(model, "float32", engine_arguments=arguments, environment=environment, **pairs.SIZES)
    with target.offline(options) as engine:
        engine.generate([Request(pairs.PROMPTS[0], pairs.SAMPLING)])


def test_mxfp4_experts_do_not_load_without_gpt_oss_as_floats(target):
    with pytest.raises(EngineError, match="in _load_weights_mxfp4"):
        answer_without(target, "gpt_oss_as_floats", gpt_oss_mxfp4()[0])


def test_a_later_draft_has_no_indices_without_index_every_draft(target):
    model = custom_checkpoint("sparse", *sparse.deepseek_v32())
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "index_share_for_mtp_iteration": True}
    with pytest.raises(EngineError, match="KeyError: 'sparse_indices'"):
        answer_without(target, "index_every_draft", model, speculative_config=drafts, enforce_eager=True)
