import sys

import pytest

from tests.engines.harness.models import checkpoint
from tests.engines.harness.running.processes import Remote


@pytest.fixture(scope="package")
def bench(target):
    """Calls `function(scheduler, *arguments)` beside a real scheduler, under dlpatch's `variables`."""
    child = Remote([sys.executable, "-m", f"{__package__}.rig.bench"], target.environment())
    try:
        child.call("start", checkpoint("llama"))
        yield lambda function, *arguments, **variables: child.call("run", function, arguments, variables)
    finally:
        child.close()
