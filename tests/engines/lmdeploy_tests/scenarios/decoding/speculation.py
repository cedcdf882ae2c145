"""Drafters, and the verification of their drafts."""

import asyncio
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dlpatch.engines.lmdeploy.serving.logits_processors import Penalties
from dlpatch.errors import UnsupportedError
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.drafters import mtp, separate
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.models.tokenizer import SPECIAL_IDS
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import (
    async_engine_of,
    before,
    completion_of,
    generation_config,
    outputs,
)
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, answer_parts, on_loop, started
from tests.engines.lmdeploy_tests.speculation import models
from tests.engines.lmdeploy_tests.speculation.spelling import generate_and_count


def speculating(model, method, drafter="", drafts=3, **options):
    config = {"method": method, "model": drafter, "num_speculative_tokens": drafts}
    return started(model, 2048, engine_arguments={"speculative_config": config}, **options)


def with_eagle3(**options):
    return speculating(models.llama(), "eagle3", models.eagle3(), **options)


def assert_drafts(pipeline, model):
    ((completion,),), counts = generate_and_count(pipeline, [Request(PROMPT, Sampling(40, logprobs=3))])
    compare.assert_greedy(model, PROMPT, completion, "float32")
    assert counts.accepted[0] > counts.steps / 5, "no drafts were accepted"


def eagle_drafts_with_the_models_embedding():
    with speculating(models.llama(), "eagle", separate.eagle(), 1) as pipeline:
        assert_drafts(pipeline, models.llama())


def dflash_drafts_beside_a_grammar():
    with speculating(separate.predictable(), "dflash", models.dflash(), 2) as pipeline:
        assert_drafts(pipeline, separate.predictable())
        assert re.fullmatch(
            "[a-m]{5} [n-z]{5}", answer(pipeline, max_tokens=30, regex="[a-m]{5} [n-z]{5}").text
        )
        # The last mask of its first block lies beyond the sequence's blocks.
        prompt = random_prompt(126, "edge")
        compare.assert_greedy(separate.predictable(), prompt, answer(pipeline, prompt), "float32")


def a_sparse_drafter_loads():
    with tempfile.TemporaryDirectory() as folder:
        _, drafting = mtp.checkpoints("DeepseekV32ForCausalLM", 1, Path(folder))
        with speculating(drafting, "deepseek_mtp", drafts=2) as pipeline:
            assert len(answer(pipeline).tokens) == 8


def pairs_that_cannot_run_are_refused():
    for model, method, drafter, cause in (
        (checkpoint("qwen2"), "eagle", separate.eagle(), "no such drafter"),
        (checkpoint("llama"), "eagle", separate.eagle(), "hidden size is not the drafter's"),
        (models.llama(num_hidden_layers=6), "eagle3", models.eagle3(), "lacks its inner states"),
    ):
        with pytest.raises(UnsupportedError, match=cause), speculating(model, method, drafter):
            pass
    with with_eagle3() as pipeline:
        with pytest.raises(Exception, match="With speculative decoding, lmdeploy has no logits"):
            answer_parts(pipeline, 0, output_logits="all")
        assert len(answer(pipeline).tokens) == 8


def a_decode_step_reads_no_lengths_from_the_device():
    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata

    from_step, uncounted = StepMetadata.from_step, []

    def note(step, counted):
        step.kv_seqlens.tolist = lambda: uncounted.append(step) or torch.Tensor.tolist(step.kv_seqlens)
        return from_step(step, counted)

    with with_eagle3() as pipeline, mock.patch.object(StepMetadata, "from_step", note):
        assert len(answer(pipeline, max_tokens=20).tokens) == 20
    assert not uncounted, "the lengths were read from the device"


def _answers(pipeline, configs):
    """The requests arrive apart, so that prefills come between the decode steps of the others."""

    async def complete(index, config):
        await asyncio.sleep(0.02 * index)
        parts = await outputs(async_engine_of(pipeline), random_prompt(5 + 3 * index, "options"), config)
        return completion_of(parts, Sampling()).tokens

    async def complete_all():
        return await asyncio.gather(*(complete(*each) for each in enumerate(configs.values())))

    return dict(zip(configs, on_loop(pipeline, complete_all()), strict=True))


def every_option_gives_the_tokens_that_it_gives_without_drafts():
    def config(max_tokens=40, fields=(), **sampling):
        return replace(generation_config(Sampling(max_tokens, **sampling)), **dict(fields))

    def stop_soon(token_ids, logits):
        logits[33] += 100
        return logits

    configs = {
        "top_k": config(temperature=1.5, top_k=2, seed=1),
        "top_p": config(temperature=1.0, top_p=0.5, seed=2),
        "min_p": config(temperature=1.2, min_p=0.3, seed=3),
        "repetition_penalty": config(repetition_penalty=1.6),
        "frequency_penalty": config(fields={"logits_processors": [Penalties(0.5, 1.0)]}),
        "min_tokens": config(min_tokens=22, stop_token_ids=[33], fields={"logits_processors": [stop_soon]}),
        "n-grams": config(120, fields={"repetition_ngram_size": 2, "repetition_ngram_threshold": 2}),
        "a grammar": config(temperature=1.0, seed=4, regex="[a-m]{9} [n-z]{9}"),
    }
    with started(models.llama(), 2048) as pipeline:
        expected = _answers(pipeline, configs)
    with with_eagle3() as pipeline:
        found = _answers(pipeline, configs)
    assert len(expected["min_tokens"]) == 22 and len(expected["n-grams"]) < 120
    wrong = [name for name in configs if found[name] != expected[name]]
    assert not wrong, f"drafts change the answers for {', '.join(wrong)}"


def a_longer_neighbour_adds_nothing_to_a_history():
    seen = set()

    def note(token_ids, logits):
        seen.update(token_ids.tolist())
        return logits

    config = replace(generation_config(Sampling(30)), logits_processors=[note])

    async def complete_both(engine):
        await asyncio.gather(*(outputs(engine, prompt, config) for prompt in (PROMPT[:3], PROMPT)))

    with with_eagle3() as pipeline:
        on_loop(pipeline, complete_both(async_engine_of(pipeline)))
    assert seen and SPECIAL_IDS["<|endoftext|>"] not in seen, "the padding is in a history"


def a_request_fails_among_its_drafts_and_the_others_go_on():
    def rule_out_all(token_ids, logits):
        return logits - torch.inf if len(token_ids) == len(PROMPT) + 7 else logits

    with with_eagle3() as pipeline:
        with pytest.raises(Exception, match="leave no token to choose"):
            answer_parts(pipeline, 30, logits_processors=[rule_out_all])
        # The place that fails lies beyond the end of this answer.
        parts = answer_parts(pipeline, 7, logits_processors=[rule_out_all])
        compare.assert_greedy(models.llama(), PROMPT, completion_of(parts, Sampling()), "float32")


def a_rank_waits_for_each_broadcast():
    from lmdeploy.pytorch.strategies.ar_spec.model_agent import ARSpecExtraInputs, ARSpecModelAgentStrategy

    works, ranks = [], SimpleNamespace(attn_tp_group=SimpleNamespace(gpu_group=None))
    with (
        mock.patch("torch.distributed.get_global_rank", return_value=0),
        mock.patch("torch.distributed.broadcast", lambda *_, **__: works.append(mock.Mock()) or works[-1]),
        ARSpecModelAgentStrategy(2).broadcast_next_token(torch.zeros(1), ARSpecExtraInputs(), ranks),
    ):
        pass
    assert works and all(work.wait.called for work in works), "a broadcast was not waited for"


def a_drafter_of_any_format_serves_a_quantised_model():
    model = checkpoint("modelslim_deepseek")
    with speculating(model, "deepseek_mtp", drafts=2, dtype="float16", quantization="ascend") as pipeline:
        assert len(answer(pipeline).tokens) == 8
    if before("0.18"):
        return
    recipe = replace(QUANTISED["modelslim"], model=lambda: separate.damped(0.08))
    model, options = custom_checkpoint("quantised", *recipe("float16")), {"quantization": "ascend"}
    with speculating(model, "dflash", models.dflash(), 2, dtype="float16", **options) as pipeline:
        _, counts = generate_and_count(pipeline, [Request(PROMPT, Sampling(40))])
    assert counts.accepted[0] > counts.steps / 5
