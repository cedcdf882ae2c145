"""A request gets the positions that sparse attention chose for each of its tokens."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

from tests.engines.harness.protocol import is_before
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.generation.calls import generate, load, started

pytestmark = [
    pytest.mark.long,
    pytest.mark.needs("chosen_positions"),
    pytest.mark.skipif(is_before("sglang", "0.5.23"), reason="It is refused."),
]

RECORD, ASK = {"enable_return_indexer_topk": True}, {"return_indexer_topk": True}
GREEDY = {"temperature": 0, "max_new_tokens": 8}


def transformers_positions(engine, folder, tokens):
    """Returns [tokens, layers, top k]. An early token's row is filled up with later positions."""
    import torch

    model, chosen = load(folder), []
    for layer in model.model.layers:
        layer.self_attn.indexer.register_forward_hook(lambda _, inputs, output: chosen.append(output[0]))
    with torch.no_grad():
        model(torch.tensor([tokens]))
    return torch.stack(chosen, 1).tolist()


def test_they_are_those_of_transformers(target):
    prompts = [random_prompt(length, "chosen") for length in (150, 40)]
    with started(target, RECORD, "deepseek_v32") as engine:
        config = json.loads(Path(engine.model, "config.json").read_text())
        for prompt, result in zip(prompts, engine.run(generate, prompts, GREEDY, ASK), strict=True):
            tokens = [*prompt, *result["output_ids"][:-1]]
            found = np.frombuffer(base64.b64decode(result["meta_info"]["indexer_topk"]), np.int32)
            found = found.reshape(len(tokens), config["num_hidden_layers"], config["index_topk"])
            expected = engine.run(transformers_positions, engine.model, tokens)
            shares = [
                len(set(ours) & (seen := {p for p in theirs if p <= token})) / len(seen)
                for token in range(len(tokens))
                for ours, theirs in zip(found[token], expected[token], strict=True)
            ]
            # Scores tie at zero, and 16 bits change the order of close ones.
            assert np.mean(shares) > 0.95 and min(shares) > 0.6


@pytest.mark.on_host
def test_a_model_without_an_indexer_is_refused(target):
    with pytest.raises(EngineError, match="a model without the indexer"), started(target, RECORD):
        pass
    with started(target, RECORD, unpatched=["record_positions"]) as engine:
        assert not engine.run(generate, [300], GREEDY, ASK)["meta_info"].get("indexer_topk")


@pytest.mark.on_host
@pytest.mark.parametrize("unpatched", [[], ["refuse_unrecorded"]], ids=str)
def test_a_server_that_does_not_record_them_says_so(target, unpatched):
    with started(target, {}, unpatched=unpatched) as engine:
        result = engine.run(generate, [300], GREEDY, ASK)
    assert ("--enable-return-indexer-topk" in str(result)) != bool(unpatched), result
