"""Quantised checkpoints in every engine, against their own arithmetic."""

from dataclasses import replace

import pytest

from dlpatch.engines.shared import features
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.text import random_prompt

PROMPTS = [random_prompt(length, "quantised") for length in (7, 40, 150)]


def split(name):
    """Returns the recipe and the dtype of a name that `checkpoint` takes."""
    key, _, dtype = name.partition(":")
    return QUANTISED[key], dtype or "float16"


def family_of(name):
    """Returns the row of the support tables for which a test of this checkpoint is evidence."""
    key = name.partition(":")[0]
    return key if key in features.QUANTISED else QUANTISED[key].format.key


def on_checkpoints(*names, short=(), recipes=None):
    """Runs a test on each checkpoint that the engine's support table and the device's dtypes allow."""

    def case(name):
        recipe, dtype = (recipes[name], "float16") if recipes else split(name)
        marks = [pytest.mark.dtype(dtype), *map(pytest.mark.needs, sorted(recipe.needs))]
        marks += [] if name in short else [pytest.mark.long]
        return pytest.param(name, recipe.format.key if recipes else family_of(name), marks=marks, id=name)

    return pytest.mark.parametrize(("name", "family"), [case(name) for name in names])


def options_for(target, name, model=None, **changes):
    """Returns the options for a checkpoint by its name, or for a changed copy of it in the folder `model`."""
    options = situations.small_options(target, "llama", split(name)[1], **changes)
    return replace(options, model=model or checkpoint(name))


def assert_answers(engine, name):
    recipe, dtype = split(name)
    answers = situations.answer(engine, PROMPTS, [24] * len(PROMPTS), logprobs=3)
    compare.assert_all_greedy(engine.model, answers, recipe.precision(dtype))


def assert_runs_quantised(target, engine, name):
    """Each scheme runs on its op, which is the vendor's own if it has one, and decode steps are replayed."""
    recipe, _ = split(name)
    config, weights = recipe.model()
    expected = {
        "quantised_experts" if ".experts." in layer else scheme.op
        for layer, scheme in recipe.schemes_by_layer(weights).items()
        # Other devices may widen floats at load.
        if scheme and (target.is_host or scheme.kind == "int")
        if not layer.startswith(f"model.layers.{config['num_hidden_layers']}.")
    }
    assert not expected - engine.observed.ops(), engine.observed.ops()
    fallbacks = engine.observed.fallbacks()
    if target.is_host:
        assert not expected & fallbacks.keys(), fallbacks
    if target.simulate:
        target.assert_fused(engine, expected)
    # The reference for experts reads their ids on the host, which no graph can.
    waits = fallbacks.keys() & {"experts", "quantised_experts", "latent_attention"}
    # Nor can the cpu's graph record a collective.
    has_host_ranks = target.is_host and len(engine.observed.ranks()) > 1
    if target.has_kernels and target.limits["captures_graphs"] and not waits and not has_host_ranks:
        assert "decode_graph" not in fallbacks
        assert engine.observed.read("graph_steps")
