import pytest

from dlpatch.vendors.ascend import vendor


@pytest.fixture(scope="session", autouse=True)
def device():
    bound = vendor.device()
    bound.bind(0)
    return bound
