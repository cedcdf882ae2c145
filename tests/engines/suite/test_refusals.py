"""What a driver says is refused at start-up is refused, by name. Sampling options are tried with the rest."""

import re

import pytest

from tests.engines.harness.features import FAMILIES, QUANTISED
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Refused, StartRefusal, load_driver
from tests.engines.harness.running.processes import EngineError

pytestmark = pytest.mark.long

ASKING = {
    "prefix_caching": {"prefix_caching": True},
    "chunked_prefill": {"chunk_tokens": 128},
    "fork": {"start_method": "fork"},
    "spawn": {"start_method": "spawn"},
    "tensor_parallel": {"ranks": 2},
}


def pytest_generate_tests(metafunc):
    driver = load_driver(metafunc.config.getoption("engine"))
    cases = {refusal.feature: (refusal, {}) for refusal in driver.start_refusals}
    for key, gap in driver.gaps.items():
        scope, _, name = key.rpartition(":")
        if isinstance(gap, Refused) and name in FAMILIES:
            asking = {"quantization": name if name in QUANTISED else None}
            cases[key] = StartRefusal(key, gap.message, gap.why, model=name), asking
        elif isinstance(gap, Refused) and name in ASKING:
            model = scope if scope in FAMILIES else "llama"
            cases[key] = StartRefusal(key, gap.message, gap.why, model=model), ASKING[name]
    metafunc.parametrize(("refusal", "asking"), cases.values(), ids=list(cases))


def test_refused_at_start(target, refusal, asking):
    model = refusal.model() if callable(refusal.model) else checkpoint(refusal.model)
    options = Options(model, max_length=512, engine_arguments=refusal.engine_arguments, **asking)
    with pytest.raises(EngineError, match=re.escape(refusal.message)), target.offline(options):
        pass
