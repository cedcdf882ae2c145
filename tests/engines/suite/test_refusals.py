"""What the support table refuses is refused at start-up. Sampling options are tried with the rest."""

import re

import pytest

from dlpatch.engines.shared.features import FAMILIES, QUANTISED
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, load_driver
from tests.engines.harness.running.processes import EngineError


def pytest_generate_tests(metafunc):
    refused = load_driver(metafunc.config.getoption("engine")).support.refused()
    metafunc.parametrize("key", [key for key, row in refused.items() if row.example or key in FAMILIES])


def test_refused_at_start(target, key):
    support = target.driver.support
    options = Options(
        checkpoint(key if key in FAMILIES else "llama"),
        max_length=512,
        quantization=key if key in QUANTISED else None,
        engine_arguments=dict(support.rows[key].example),
    )
    with pytest.raises(EngineError, match=re.escape(support.refusal(key))), target.offline(options):
        pass
