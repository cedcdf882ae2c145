"""A watermark is found with its key and with no other, and costs a device no wait."""

import json

import pytest

from tests.engines.harness.checks import situations, waits
from tests.engines.harness.protocol import Request, Sampling, is_before
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.generation.calls import started

pytestmark = [pytest.mark.long, pytest.mark.needs("watermarking")]

PROMPTS = [random_prompt(length, "marked") for length in (9, 150)]
KEYS = {"gumbel": ("c0ffee", "decade"), "synthid": ([654, 400, 836, 123, 340], [443, 597, 160, 57, 29])}
ALGORITHMS = ["gumbel", *([] if is_before("sglang", "1") else ["synthid"])]
on_each = pytest.mark.parametrize("algorithm", ALGORITHMS)


def marking(target, algorithm, **changes):
    config = {"default_enabled": True, "key" if algorithm == "gumbel" else "keys": KEYS[algorithm][0]}
    arguments = {"enable_watermark": True, "watermark_config": json.dumps(config)}
    return started(
        target, arguments | ({} if algorithm == "gumbel" else {"watermark_algorithm": algorithm}), **changes
    )


def gumbel_score(engine, key, prompt, tokens):
    import importlib

    module = "detector" if is_before("sglang", "1") else "gumbel.detector"
    detector = importlib.import_module(f"sglang.srt.sampling.watermarking.{module}").WatermarkDetector(key)
    return detector.detect_tokens(tokens, prompt_token_ids=prompt).combined.z_score


def synthid_score(engine, keys, prompt, tokens):
    """Returns by how many deviations the tokens' coins exceed a half."""
    import torch
    from sglang.srt.sampling.watermarking.synthid import algorithm

    windows = torch.tensor([0] * 4 + tokens).unfold(0, 5, 1).unique(dim=0)
    contexts = algorithm.hash_contexts(windows[:, :4], algorithm.compute_hash_iv(keys))
    coins = algorithm.compute_g_values_torch(contexts, windows[:, 4:], torch.tensor(keys)).float()
    return float((2 * coins.mean() - 1) * coins.numel() ** 0.5)


def answers(engine, length):
    requests = [Request(prompt, Sampling(length, 1.5, top_p=0.99, seed=5)) for prompt in PROMPTS]
    return [completion.tokens for (completion,) in engine.generate(requests)]


@on_each
def test_only_its_key_finds_it(target, algorithm):
    score = gumbel_score if algorithm == "gumbel" else synthid_score
    with marking(target, algorithm) as engine:
        for prompt, tokens in zip(PROMPTS, answers(engine, 60), strict=True):
            own, other = (engine.run(score, key, prompt, tokens) for key in KEYS[algorithm])
            assert own > 5 and other < 4, (own, other)
        situations.alone(engine)
        if target.simulate:
            waits.assert_one_wait_a_step(engine.observed, lambda: answers(engine, waits.TOKENS))


@pytest.mark.simulator
@on_each
def test_sglangs_own_code_gives_the_same_tokens_but_waits(target, algorithm):
    with marking(target, algorithm) as engine:
        expected = [engine.complete(prompt, Sampling(40, 1.5, seed=5))[0].tokens for prompt in PROMPTS]
    patches = [
        f"{verb}_without_waiting" for verb in ("force", "record", "commit", "filter")[: 2 * len(ALGORITHMS)]
    ]
    with marking(target, algorithm, unpatched=patches) as engine:
        assert expected == [
            engine.complete(prompt, Sampling(40, 1.5, seed=5))[0].tokens for prompt in PROMPTS
        ]
        _, places = waits.in_decode_steps(engine.observed, lambda: answers(engine, waits.TOKENS))
    files = ["core.py"] if is_before("sglang", "1") else ["gumbel/algorithm.py", "gumbel/state.py"]
    for file in files if algorithm == "gumbel" else ["synthid/state.py", "layers/sampler.py"]:
        assert file in str(places), places


@pytest.mark.on_host
@on_each
def test_without_the_patch_sglang_demands_cuda(target, algorithm):
    patch = "watermark_anywhere" if algorithm == "gumbel" else "synthid_anywhere"
    with (
        pytest.raises(EngineError, match=r"requires .*(cuda|CUDA)"),
        marking(target, algorithm, unpatched=[patch]),
    ):
        pass
