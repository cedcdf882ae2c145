"""Several ranks in every engine. `ENGINE_tests/ranks/layouts.py` says how an engine spells a `Layout`.

That module has:

- `OLDEST`, the first release that has these layouts;
- `spelled(options, layout)`, which returns the options for the offline API and the server alike;
- `serve(target, options)`, a context manager that gives a running `Server`;
- `on_replica(server, number)`, which returns the completions `Endpoint` of one replica.
"""

import importlib
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED, modelslim
from tests.engines.harness.protocol import Sampling, is_before
from tests.engines.harness.text import random_prompt
from tests.engines.suite import quantised

#: Under `Layout.balanced`: the spare copies of experts, and the steps between two rebalances.
REDUNDANT_EXPERTS, REBALANCE_STEPS = 2, 12


@dataclass(frozen=True)
class Layout:
    tensor: int = 1  # the ranks of one replica and stage, which split the heads
    replicas: int = 1  # each has its own requests and cache
    stages: int = 1
    experts: bool = False  # all ranks of a stage share out whole experts, across the replicas
    balanced: bool = False

    @property
    def ranks(self):
        return self.tensor * self.replicas * self.stages


def spelling(target):
    module = importlib.import_module(f"tests.engines.{target.engine}_tests.ranks.layouts")
    if is_before(target.engine, module.OLDEST):
        pytest.skip(f"needs release {module.OLDEST}")
    return module


def laid_out(target, options, layout):
    """Returns the options of that layout. `options` may also be the name of a family."""
    if isinstance(options, str):
        options = situations.small_options(target, options, target.exact_dtype(options))
    environment = dict(options.environment)
    if target.simulate and layout.ranks > 2:
        environment["DLPATCH_SIMULATOR_OPTIONS"] = f"devices={layout.ranks}"
    if layout.balanced:
        environment["DLPATCH_PACKS"] = f"{__name__}.placement_probe"
    return spelling(target).spelled(replace(options, environment=environment), layout)


def serve(target, options, layout):
    return spelling(target).serve(target, laid_out(target, options, layout))


def by_header(server, number):
    """Is `on_replica` for a server that reads the replica from a header."""
    pinned = copy(server)
    pinned.client = server.client.with_options(default_headers={"X-data-parallel-rank": str(number)})
    return pinned.endpoint("completions")


def assert_right_under_uneven_load(server, precision, on_replica=by_header):
    """An idle replica, and then loads and phases that differ. Some counts do not divide between two ranks."""

    def ask(replica, length, max_tokens):
        prompt = random_prompt(length, f"rank {replica}")
        return prompt, on_replica(server, replica).complete(prompt, Sampling(max_tokens, logprobs=3))[0]

    answers = [ask(1, 31, 6)]
    with ThreadPoolExecutor(4) as pool:
        answers += pool.map(lambda index: ask(int(index == 0), 5 + 47 * index, 16), range(4))
    compare.assert_all_greedy(server.model, answers, precision)
    server.wait_until_cache_is_free()


def assert_replayed(target, engine):
    """The host's graphs cannot record a collective, but a device's do."""
    if target.simulate:
        assert GRAPH not in engine.observed.fallbacks() and engine.observed.read("graph_steps")


def assert_experts_moved(engine):
    """Checks, by the weights that reached the kernels, that each rank came to hold an expert of another."""
    for rank in engine.observed.ranks():
        first, arrived = {}, set()
        for note in engine.observed.read("placements", rank):
            arrived |= set(note["experts"]) - first.setdefault(note["layer"], set(note["experts"]))
        assert arrived, f"the process {rank} kept its experts: {first}"


def int8_deepseek(target):
    """Returns the options and the precision of a model whose layers of experts are all packed alike."""
    recipe = replace(
        QUANTISED["modelslim_deepseek"], plan={".*kv_b_proj": None, ".*": modelslim.W8A8_DYNAMIC}
    )
    model = custom_checkpoint("balanced int8", *recipe("float16"))
    return quantised.options_for(target, "modelslim_deepseek", model), recipe.precision("float16")
