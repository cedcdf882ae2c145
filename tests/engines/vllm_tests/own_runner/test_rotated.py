"""Drafters beside a checkpoint that ModelSlim has rotated."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN
from tests.engines.harness.models.drafters import separate
from tests.engines.harness.models.quantised import QUANTISED, deepseek_mtp
from tests.engines.harness.models.quantised.rotated import rotate, with_rotation_files
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.own_runner import models
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.34")]


def exacting_mtp():
    """Its MTP layer needs its own last norm, and reads only the channels that the model's one silences."""
    config, weights = deepseek_mtp()
    # The two models round differently, which changes the share of good guesses less if that is high.
    weights |= {
        name: x / 4 for name, x in weights.items() if name.endswith(("o_proj.weight", "down_proj.weight"))
    }
    layer, draw = f"model.layers.{config['num_hidden_layers']}", np.random.default_rng(0)
    is_silent, signs = np.arange(HIDDEN) % 4 == 3, draw.choice([-1, 1], HIDDEN)
    weights["model.norm.weight"] = weights["model.norm.weight"] * ~is_silent
    weights[f"{layer}.shared_head.norm.weight"] = weights["model.norm.weight"] * signs
    noise = draw.normal(size=(HIDDEN, HIDDEN)) * is_silent
    weights[f"{layer}.eh_proj.weight"] = np.hstack([np.diag(signs), noise])
    return config, weights


def checkpoints(method):
    """Returns the quantised model, the same when rotated, and that with the files for drafters."""
    make = exacting_mtp if method == "mtp" else lambda: separate.damped(0.08)
    recipe = replace(
        QUANTISED["modelslim_deepseek" if method == "mtp" else "modelslim"], model=make, smoothed=False
    )
    rotated = custom_checkpoint("rotated", *replace(recipe, model=lambda: rotate(*make()))())
    last_norm = None if method == "eagle3" else make()[1]["model.norm.weight"]
    return custom_checkpoint("unrotated", *recipe()), rotated, with_rotation_files(rotated, last_norm)


def options_for(target, method, model):
    is_mtp = method == "mtp"
    speculation = {"method": "mtp", "num_speculative_tokens": 2} if is_mtp else models.speculation(method, 2)
    arguments = {"speculative_config": speculation, "disable_log_stats": False}
    return replace(
        small(target, "deepseek_v3" if is_mtp else "qwen3", engine_arguments=arguments), model=model
    )


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash"])
def test_drafts_are_accepted_as_often_as_without_the_rotation(target, method):
    unrotated, rotated, complete = checkpoints(method)
    prompts, shares = [random_prompt(length, "rotated") for length in (1, 5, 12, 20, 45, 90)], []
    target.release()
    for model, for_oracle in (complete, rotated), (unrotated, unrotated):
        with target.offline(options_for(target, method, model)) as engine:
            compare.assert_all_greedy(for_oracle, situations.answer(engine, prompts, [40] * 6, 3), "int8")
            counters = engine.run(in_engine.counters)
        drafted, accepted = (
            counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")
        )
        shares.append(accepted / drafted)
    print(f"The shares of accepted drafts, rotated and not: {shares}")
    # The two models round differently, so they give other answers.
    assert shares[0] > 0.75 * shares[1] > 0.1


def test_eagle_is_refused(target):
    target.release()
    options = options_for(target, "eagle", checkpoints("eagle")[2])
    with pytest.raises(EngineError, match="rotated, so the eagle drafter"), target.offline(options):
        pass
