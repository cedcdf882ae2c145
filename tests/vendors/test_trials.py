"""The trial at start raises no false alarm for the kernels of any vendor that runs without a simulator."""

import pytest

from dlpatch.vendors import registry
from tests.vendors.stand_ins import running

VENDORS = [name for name in registry.BUILT_IN if not registry.load(name).simulated_chips]


@pytest.mark.long
@pytest.mark.parametrize("vendor", VENDORS)
def test_at_real_models_sizes(vendor):
    path = [running.STAND_INS / vendor]
    running.python("-m", "tests.kernels.trial_of_real_specs", path=path, DLPATCH_VENDOR=vendor, timeout=900)
