"""Each way of asking for dlpatch, with the engine's default options, under fork and spawn."""

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.text import random_prompt

pytestmark = pytest.mark.long

START_METHODS = [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("fork", "spawn")]


@pytest.mark.parametrize("way_in", ["import", "apply", "run"])
@pytest.mark.parametrize("start_method", START_METHODS)
def test_offline(target, way_in, start_method):
    # With no vendor named, detection has to find the CPU.
    environment = {"DLPATCH_VENDOR": ""} if target.is_host else {}
    options = Options(checkpoint("qwen3"), start_method=start_method, environment=environment)
    with target.offline(options, way_in) as engine:
        situations.alone(engine)
        engine.child.processes()
        engine.child.call("stop")
        assert engine.child.survivors(seconds=120) == []


@pytest.mark.parametrize("start_method", START_METHODS)
def test_server(target, start_method):
    with target.serve(Options(checkpoint("qwen3"), start_method=start_method)) as server:
        chat, words = server.endpoint("chat"), random_prompt(20, "default")
        completion = chat.stream(words, Sampling(16))
        compare.assert_greedy(server.model, chat.prompt(words), completion, server.dtype)
        server.press_control_c()
        assert server.child.survivors(seconds=120) == []
