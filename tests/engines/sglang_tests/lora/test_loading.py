"""Adapters come and go while SGLang serves. One that cannot work leaves the others as they are."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.running.routes import post
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.lora import spelling
from tests.engines.suite.features.lora.adapters import ATTENTION, FAULTY, MLP, PREFIX, adapter, answer_with

pytestmark = [pytest.mark.long, pytest.mark.needs("lora")]


def load(engine, each, as_tensors=False):
    if not as_tensors:
        result = engine.load_lora_adapter(each.name, each.folder)
    else:
        from safetensors.torch import load_file

        config = json.loads(Path(each.folder, "adapter_config.json").read_text())
        tensors = load_file(Path(each.folder, "adapter_model.safetensors"))
        result = engine.load_lora_adapter_from_tensors(each.name, tensors, config)
    return None if result.success else result.error_message


def unload(engine, each):
    assert engine.unload_lora_adapter(each.name).success


@pytest.mark.parametrize("overlaps", [False, True], ids=["in a step", "beside the steps"])
def test_more_adapters_than_slots_and_some_that_are_refused(target, tmp_path, overlaps):
    wide, narrow = adapter("llama", 16, (*ATTENTION, *MLP, "lm_head")), adapter("llama", 4, ATTENTION)
    start = spelling.open_to_any(target, "llama", slots=2, host_slots=4, enable_lora_overlap_loading=overlaps)
    with target.offline(start) as engine:
        assert engine.run(load, wide) is None and engine.run(load, narrow, True) is None
        # Each takes the slot of another, whose factors must be gone.
        for batch in ([wide, None], [narrow, None], [wide, None, narrow, wide]):
            answer_with(target, engine, batch)

        def change_the_head(factors):
            factors[f"{PREFIX}lm_head.base_layer.weight"] *= 2

        own = {
            "head": (
                lambda: adapter("llama", 4, ("lm_head",), change_the_head, saves_embeddings=True),
                "lm_head is not",
            ),
            "rank": (lambda: adapter("llama", 4, ATTENTION, rank_pattern={"o_proj": 32}), "its rank is 32"),
        }
        for make, message in (FAULTY | own).values():
            assert re.search(message, engine.run(load, make()))
        engine.run(unload, wide)
        # The same name and path then stand for other factors, which must not get the old prefix.
        prompts, path = [random_prompt(150, "reloaded")], tmp_path / "same"
        for each in (wide, narrow):
            same = replace(each, folder=str(shutil.copytree(each.folder, path, dirs_exist_ok=True)))
            assert engine.run(load, same) is None
            answer_with(target, engine, [same], prompts, tokens=2)
            engine.run(unload, same)


def test_through_the_server(target):
    each, prompt = adapter("llama", 8, ATTENTION + MLP), random_prompt(20, "served")
    options, key = spelling.open_to_any(target, "llama", slots=2, host_slots=4), "secret"
    with target.serve(
        replace(options, server_arguments=[*options.server_arguments, "--admin-api-key", key])
    ) as server:
        completions = server.endpoint("completions")
        with pytest.raises(EngineError, match="never been loaded"):
            completions.complete(prompt, Sampling(8), lora_path=each.name)
        with pytest.raises(EngineError, match="lora_id"):
            post(server, "/generate", input_ids=prompt, lora_id="word")
        with pytest.raises(EngineError, match="no place"):
            post(
                server,
                "/load_lora_adapter",
                key,
                lora_name=each.name,
                lora_path=FAULTY["a tower"][0]().folder,
            )
        post(server, "/load_lora_adapter", key, lora_name=each.name, lora_path=each.folder)
        (answer,) = completions.complete(prompt, Sampling(8), lora_path=each.name)
        compare.assert_greedy(each.merged, prompt, answer, server.dtype)
        assert not post(server, "/unload_lora_adapter", key, lora_name=each.name)["loaded_adapters"]
        compare.assert_greedy(server.model, prompt, *completions.complete(prompt, Sampling(8)), server.dtype)
