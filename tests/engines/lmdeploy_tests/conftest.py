import pytest

from tests.engines.lmdeploy_tests.child import scenario_runner


@pytest.fixture(scope="package")
def run_scenario(target):
    """Runs a scenario with all patches. The scenarios share one process, because its start is slow."""
    with scenario_runner(target) as child:
        yield lambda name, *arguments: child.call("run", name, *arguments)
