import shutil

import pytest

from tests.support.project import Project
from tests.support.workshop import IndexServer, Workshop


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
