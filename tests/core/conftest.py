import pytest

from tests.core.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
