"""An adapter of which the engine would leave a part out is refused at the start, by that part's name."""

import pytest

from tests.engines.harness.running.processes import EngineError
from tests.engines.suite.features.lora.adapters import FAULTY, options

pytestmark = [pytest.mark.needs("lora"), pytest.mark.long, pytest.mark.engine("sglang", "lmdeploy")]


@pytest.mark.parametrize("fault", ["a layer that the model lacks", "another width"])
def test_the_start_is_refused(target, fault):
    make, message = FAULTY[fault]
    with pytest.raises(EngineError, match=message), target.offline(options(target, "llama", [make()])):
        pass
