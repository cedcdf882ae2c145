"""SGLang scales DeepSeek's queries by position only where it joins their latent and rope parts."""

import json
import shutil

import pytest

from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.text import random_prompt

pytestmark = [pytest.mark.on_host, pytest.mark.long]

UNSCALED = 8


def prompt_logprobs(target, model):
    with target.offline(Options(str(model), "float32", cache_tokens=2048, max_length=512)) as engine:
        ((answer,),) = engine.generate([Request(random_prompt(30, "scaled"), Sampling(1, prompt_logprobs=1))])
    return answer.prompt_logprobs


def test_a_config_that_scales_queries_changes_only_the_later_positions(target, tmp_path):
    model = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model")
    scaling = {"llama_4_scaling": {"original_max_position_embeddings": UNSCALED, "beta": 2.0}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | scaling))
    plain, scaled = (prompt_logprobs(target, path) for path in (checkpoint("deepseek_v3"), model))
    assert scaled[:UNSCALED] == pytest.approx(plain[:UNSCALED], abs=1e-3)
    assert scaled[UNSCALED:] != pytest.approx(plain[UNSCALED:], abs=1e-2), "the scaling was dropped"
