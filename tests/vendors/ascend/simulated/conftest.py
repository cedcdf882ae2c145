import pytest

from dlpatch.kernels import fallbacks
from dlpatch.vendors.ascend import simulator, vendor
from dlpatch.vendors.ascend.simulator import settings

from .common import CHIP
from .legality import as_card


@pytest.fixture(scope="session", autouse=True)
def device():
    bound = vendor.device()
    bound.bind(0)
    return bound


@pytest.fixture(params=["8.5"] if CHIP == "310P" else settings.CANN_VERSIONS)
def cann(request, monkeypatch):
    """Puts the kernels and the simulator under each release in turn. torch_npu has read its own already."""
    with as_card(CHIP, request.param) as card:
        monkeypatch.setattr(simulator._machines[0], "card", card)
        yield request.param


@pytest.fixture
def reasons(monkeypatch):
    found = []
    monkeypatch.setattr(fallbacks, "record", lambda op, reason, *_, **__: found.append(reason))
    return found
