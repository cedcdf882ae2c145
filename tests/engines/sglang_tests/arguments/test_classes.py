"""Each option works, is refused by name, or is reported as having no effect."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from dlpatch.engines.sglang.arguments import ARGUMENTS
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.protocol import Completion
from tests.engines.harness.text import random_prompt

PROMPT = random_prompt(21, "options")
# The host's side of SGLang runs these, but they meet the cache, the model or the device's events.
NEAR_THE_DEVICE = {
    "enable_custom_logit_processor": True,
    "enable_return_hidden_states": True,
    "enable_prefill_weight_versions": True,
    "enable_session_radix_cache": True,
    "enable_streaming_session": True,
    "enable_metrics": True,
    "enable_mfu_metrics": True,
    "enable_forward_pass_metrics": True,
    "enable_priority_scheduling": True,
    "radix_eviction_policy": "lfu",
    "scheduler_recv_interval": 2,
    "weight_loader_disable_mmap": True,
    "weight_loader_drop_cache_after_load": True,
}


def defaults():
    from msgspec.structs import asdict
    from sglang.srt.server_args import ServerArgs

    return {name: value for name, value in asdict(ServerArgs(model_path="")).items() if name[0] != "_"}


def defaults_of(scheduler):
    return defaults()


@pytest.mark.on_host
def test_each_option_is_classed(bench):
    assert bench(defaults_of).keys() - ARGUMENTS.classed == set()
    assert not ARGUMENTS.reasons.keys() & (ARGUMENTS.refused | ARGUMENTS.working)


def other_than(default):
    return not default if isinstance(default, bool) else 3 if isinstance(default, int | float) else "other"


def steered(engine, token):
    """Returns the answer to a request whose own processor allows one token, with its hidden states."""
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    others = [each for each in range(engine.tokenizer_manager.model_config.vocab_size) if each != token]
    result = engine.generate(
        input_ids=PROMPT,
        sampling_params={"temperature": 0, "max_new_tokens": 4, "custom_params": {"token_ids": others}},
        custom_logit_processor=DisallowedTokensLogitsProcessor.to_str(),
        return_hidden_states=True,
    )
    return list(result["output_ids"]), result["meta_info"]["hidden_states"]


def head_of(model):
    from safetensors.torch import load_file

    tensors = load_file(f"{model}/model.safetensors")
    return tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).float().numpy()


@pytest.mark.long
@pytest.mark.on_host
def test_options_without_effect_are_reported_and_the_answers_stay_right(target, bench):
    known = bench(defaults_of)
    unused = {name: other_than(known[name]) for name in known.keys() & ARGUMENTS.reasons}
    working = {name: value for name, value in NEAR_THE_DEVICE.items() if name in known}
    options = situations.small_options(target, "llama", "float32", engine_arguments=unused | working)
    with target.offline(options) as engine:
        situations.batched(engine)
        situations.prefix_caching(engine)
        tokens, states = engine.run(steered, 77)
        noticed = re.findall(r"`--([\w-]+)` has no effect here", engine.child.output())
    assert sorted(noticed) == sorted(name.replace("_", "-") for name in unused)
    assert tokens == [77] * 4
    for step, state in enumerate([states[0][-1], *states[1:]]):
        best = int(np.argmax(head_of(options.model) @ state))
        compare.assert_greedy(
            options.model, PROMPT + tokens[:step], Completion([best], "", "length"), "float32"
        )


@pytest.mark.long
@pytest.mark.newest
def test_looped_layers_give_the_same_answers_in_graphs_as_without(target):
    """transformers has no such loop. With all weight on the anchor, the loop must change nothing."""
    options = situations.small_options(target, "qwen3", target.exact_dtype("qwen3"))

    def answers(eager, beta):
        loop = {"start": 0, "end": 1, "k": 2, "anchor_beta": beta, "cache_strategy": "first"}
        arguments = {"training_free_loop": json.dumps(loop), "chunked_prefill_size": -1}
        looped = replace(
            options, eager=eager, chunk_tokens=None, prefix_caching=False, engine_arguments=arguments
        )
        with target.offline(looped) as engine:
            return situations.answer(engine, [PROMPT], [12], logprobs=3)

    compare.assert_all_greedy(options.model, answers(False, 1.0), options.dtype)
    assert answers(False, 0.0)[0][1].tokens == answers(True, 0.0)[0][1].tokens
