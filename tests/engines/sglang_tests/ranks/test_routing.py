"""What SGLang records of the routing is what transformers chooses."""

import base64
from dataclasses import replace

import numpy as np
import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.protocol import is_before
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.ranks.layouts import OLDEST, with_arguments

pytestmark = [pytest.mark.long, pytest.mark.skipif(is_before("sglang", OLDEST), reason=f"needs {OLDEST}")]
# Three requests leave a row of padding in a graph.
PROMPTS = [random_prompt(length, "routed") for length in (5, 150, 18)]


def returned_and_expected(engine, model):
    """Returns the sorted experts of every token and layer, from SGLang and from transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    answers = engine.generate(input_ids=PROMPTS, sampling_params=sampling, return_routed_experts=True)
    plain, returned, expected = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), [], []
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tokens = torch.tensor([[*prompt, *answer["output_ids"][:-1]]])
        logits = torch.stack(plain(tokens, output_router_logits=True).router_logits, 1)
        expected.append(logits.topk(plain.config.num_experts_per_tok).indices.numpy())
        ids = np.frombuffer(base64.b64decode(answer["meta_info"]["routed_experts"]), np.int32)
        returned.append(ids.reshape(expected[-1].shape))
    return np.sort(np.concatenate(returned)), np.sort(np.concatenate(expected))


def assert_routed_as_transformers(engine):
    returned, expected = engine.run(returned_and_expected, engine.model)
    # Rounding to 16 bits decides some near ties the other way.
    assert (returned == expected).mean() >= (1 if engine.dtype == "float32" else 0.97)
    return returned


def start_record(engine):
    engine.start_expert_distribution_record()


def recorded_load(engine, folder):
    import torch

    engine.dump_expert_distribution_record()
    (file,) = folder.glob("*.pt")
    return torch.load(file, map_location="cpu")["logical_count"].sum(0).tolist()


def routed(target, **arguments):
    options = situations.small_options(target, "qwen3_moe", target.dtypes[0])
    return with_arguments(options, enable_return_routed_experts=True, **arguments)


def test_the_recorded_load_counts_each_token_once_and_no_padding(target, tmp_path):
    # The overlap scheduler runs one more step for a request that has ended.
    options = routed(target, expert_distribution_recorder_mode="stat", disable_overlap_schedule=True)
    options = replace(options, environment={"SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": str(tmp_path)})
    with target.offline(options) as engine:
        engine.run(start_record)
        returned = assert_routed_as_transformers(engine)
        load = engine.run(recorded_load, tmp_path)
        assert bool(engine.observed.read("graph_steps")) == target.decodes_in_graphs
    by_layer = returned.swapaxes(0, 1)
    assert load == [np.bincount(ids.ravel(), minlength=len(load[0])).tolist() for ids in by_layer]


@pytest.mark.parametrize("layout", ["attn_dp_size", "pp_size"])
def test_two_ranks_return_the_routed_experts(target, layout):
    options = replace(routed(target, **{layout: 2}), ranks=1 if layout == "pp_size" else 2)
    with target.offline(options) as engine:
        assert_routed_as_transformers(engine)
