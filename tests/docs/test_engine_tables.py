"""The tables of features and models say what the engine suite tests."""

import pytest

from dlpatch.engines.shared.features import FAMILIES, FEATURES
from tests.engines.harness.protocol import ENGINES, load_driver
from tools import feature_tables


def test_the_tables_are_current():
    stale = [path.name for path, page in feature_tables.pages().items() if page != path.read_text()]
    assert not stale, "run: python -m tools.feature_tables"


@pytest.mark.parametrize("engine", ENGINES)
def test_each_gap_names_something_that_the_suite_tries(engine):
    for key in load_driver(engine).gaps:
        scope, _, name = key.rpartition(":")
        assert scope in feature_tables.SCOPES and name in FEATURES | FAMILIES, key


@pytest.mark.parametrize("engine", ENGINES)
def test_each_feature_of_one_engine_names_its_test(engine):
    for test in load_driver(engine).own_features.values():
        file, _, function = test.partition("::")
        assert f"def {function}" in (feature_tables.SUITE / f"{engine}_tests" / file).read_text(), test
