"""How vLLM is asked to speculate, and how it counts."""

import json
from dataclasses import replace

import numpy as np

from tests.engines.harness.protocol import is_before
from tests.engines.suite.features.speculation import Counts
from tests.engines.vllm_tests import in_engine

METHODS = () if is_before("vllm", "0.34") else ("ngram", "eagle", "eagle3", "draft_model", "dflash", "mtp")
HAS_TREES = False
# Between them, the methods cover both ways to draw a draft and both schedulers.
_SAMPLED, _SYNCHRONOUS = "eagle3", "eagle"


def speculating(options, drafting, drafter):
    config = {"method": drafting.method, "num_speculative_tokens": drafting.depth}
    config |= {"model": drafter} if drafter else {}
    config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if drafting.method == "ngram" else {}
    config |= {"draft_sample_method": "probabilistic"} if drafting.method == _SAMPLED else {}
    arguments = {"speculative_config": config, "disable_log_stats": False}
    arguments |= {"async_scheduling": False} if drafting.method == _SYNCHRONOUS else {}
    return replace(
        options,
        engine_arguments=options.engine_arguments | arguments,
        server_arguments=[*options.server_arguments, "--speculative-config", json.dumps(config)],
    )


def counted(engine, requests):
    before, answers = engine.run(in_engine.counters), engine.generate(requests)
    after = engine.run(in_engine.counters)
    names = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens_per_pos"
    return answers, Counts(*(np.subtract(after[name], before[name]).tolist() for name in names))
