"""The options of a diffusion model's requests, and the ends of its answers."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from dlpatch.errors import UnsupportedError
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.decoding import models
from tests.engines.lmdeploy_tests.driver import driver, engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import answer, started

# It ends inside a block.
PROMPT = random_prompt(9, "diffusion")


def diffusing(model=None, length=models.BLOCK, **options):
    arguments = {
        "dllm_block_length": length,
        "dllm_unmasking_strategy": "sequential",
        "trust_remote_code": True,
    }
    return started(model or models.sdar(), engine_arguments=arguments, **options)


def what_cannot_work_is_refused():
    for options, cause in (
        ({"chunk_tokens": 126, "max_batch": 4}, "must divide"),
        ({"model": checkpoint("qwen3")}, "no diffusion model"),
    ):
        with pytest.raises(UnsupportedError, match=cause), diffusing(**options):
            pass
    with diffusing() as pipeline:
        for name, option in (
            ("logprobs", {"logprobs": 1}),
            ("response_format", {"regex": "a+"}),
            ("repetition_penalty", {"repetition_penalty": 1.2}),
            ("min_new_tokens", {"min_tokens": 2}),
        ):
            with pytest.raises(Exception, match=re.escape(f"has no {name}.")):
                answer(pipeline, PROMPT, **option)
        assert len(answer(pipeline, PROMPT).tokens) == 8


def a_block_of_one_token_is_counted_rightly():
    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata

    from_step, agree = StepMetadata.from_step, []

    def note(step, counted):
        metadata = from_step(step, counted)
        agree.append(list(metadata.batch.kv_lens) == step.kv_seqlens.tolist())
        return metadata

    with diffusing(length=1) as pipeline, mock.patch.object(models, "BLOCK", 1):
        with mock.patch.object(StepMetadata, "from_step", note):
            tokens = answer(pipeline, PROMPT, max_tokens=4).tokens
        assert agree and all(agree), "a step has other lengths than the engine's"
        below = models.shortfalls_from_left_to_right(pipeline, models.sdar(), PROMPT, tokens)
    compare.assert_best(models.sdar(), below, "float32")


def each_request_keeps_its_options_and_its_end():
    def together(*samplings):
        return [
            each.tokens for (each,) in driver.generate(pipeline, [Request(PROMPT, it) for it in samplings])
        ]

    with diffusing() as pipeline:
        greedy, hot = Sampling(10), Sampling(10, temperature=2.0, top_k=50, seed=1)
        (plain,), (drawn,) = together(greedy), together(hot)
        assert together(greedy, hot) == [plain, drawn], "a request has taken its neighbour's options"
        (first,) = together(Sampling(10, stop_token_ids=[plain[0]]))
        assert len(first) <= 1, "the stop token in the prompt's block was passed over"
        # The answer's last block has the places 7 to 9.
        place = next(place for place in (7, 8) if drawn[place] not in drawn[:place])
        (last,) = together(replace(hot, stop_token_ids=[drawn[place]]))
        assert last in (drawn[:place], drawn[: place + 1]), "the stop token in the last block was passed over"
        assert together(greedy, Sampling(10, stop_token_ids=[3, 4, 5]))[0] == plain


def a_request_fails_alone():
    with diffusing() as pipeline:
        agent = engine_of(pipeline).executor.model_agent
        get_logits = agent.get_logits
        with (
            mock.patch.object(agent, "get_logits", lambda hidden: get_logits(hidden) * torch.nan),
            pytest.raises(Exception, match="not finite"),
        ):
            answer(pipeline, PROMPT)
        assert len(answer(pipeline, PROMPT).tokens) == 8
