import hashlib
import shutil
import time

import pytest

from tests.support.project import Project
from tests.support.workshop import IndexServer, Workshop

SLICE_BEGAN = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--slice", metavar="SEED", help="begin at the test that the seed chooses, and stop early"
    )
    parser.addoption(
        "--slice-seconds", type=float, default=120, help="after this time, a slice begins no further test"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A slice keeps the order of the tests, because neighbours share fixtures and engines."""
    if (seed := config.getoption("slice")) and items:
        first = int(hashlib.sha256(seed.encode()).hexdigest(), 16) % len(items)
        items[:] = items[first:] + items[:first]


def pytest_report_collectionfinish(config, items):
    if config.getoption("slice") and items:
        return f"The slice {config.getoption('slice')} begins at {items[0].nodeid}"
    return []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.config.getoption("slice"):
        now = time.monotonic()
        if now - item.config.stash.setdefault(SLICE_BEGAN, now) > item.config.getoption("slice_seconds"):
            pytest.skip("The slice's time is over.")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture(scope="module")
def first_workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("locked"))


@pytest.fixture
def lock_once(shop, first_workshop):
    """Gives the workshop a pack that is locked with toy 1.0. A module's tests share one run of `lock`."""

    def lock(pack, core, **modules):
        if not first_workshop.lock_file.exists():
            first_workshop.pack(pack, **modules)
            first_workshop.lock(first_workshop.wheel("1.0", core))
        shutil.copytree(first_workshop.root, shop.root, dirs_exist_ok=True)
        return shop

    return lock


@pytest.fixture
def server(shop):
    """The workshop's wheels, as its only index."""
    server = IndexServer(shop.wheels)
    shop.env["PIP_INDEX_URL"] = server.url
    yield server
    server.stop()
