import json
import os

import pytest

from tests.support.processes import dlpatch, python
from tests.vendors.example import install_example


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder that the command wrote, and the one into which its wheel was unpacked."""
    folder = tmp_path_factory.mktemp("new")
    assert "pip install -e ./zeta_2_vendor" in dlpatch("new-vendor", " Zeta_2", cwd=folder).stdout
    return folder / "zeta_2_vendor", install_example(folder, folder / "zeta_2_vendor")


def with_path(*folders):
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, *filter(None, [os.getenv("PYTHONPATH")])]))}


@pytest.mark.build
def test_the_package_installs_and_is_found_with_the_tier_and_without_torch(written, tmp_path):
    for module in ("torch", "triton"):
        (tmp_path / f"{module}.py").write_text(f"raise SystemExit('{module} was imported')")
    done = dlpatch("status", "--vendor", "zeta_2", "--json", **with_path(written[1], tmp_path))
    report = json.loads(done.stdout)
    assert (report["vendor"], report["errors"]) == ("zeta_2", [])
    assert report["tiers"] == "Triton's, then the reference"
    assert (
        "is in use" in dlpatch("new-vendor", "zeta_2", cwd=tmp_path, code=2, **with_path(written[1])).stderr
    )


@pytest.mark.build
@pytest.mark.torch
def test_its_tests_run_verify_and_the_suite_of_an_installed_engine(written, tmp_path):
    project, site = written
    (tmp_path / "lmdeploy.py").touch()
    (suite := tmp_path / "checkout/tests/engines").mkdir(parents=True)
    (suite / "conftest.py").write_text("import sys; open('asked', 'w').write(' '.join(sys.argv[1:]))")
    variables = {"CHECKOUT": tmp_path / "checkout", **with_path(site, tmp_path)}
    done = python("-m", "pytest", "-k", "kernel or lmdeploy", cwd=project, code=1, **variables)
    assert "The vendor zeta_2 cannot import torch_zeta_2" in done.stdout
    asked = (tmp_path / "checkout/asked").read_text()
    assert asked == "tests/engines --engine lmdeploy --vendor zeta_2 -m not long"


@pytest.mark.parametrize("name", ["", "2x", "my-card", "a/b", "../up", "é", "a__b", "a_", "x" * 33])
def test_a_bad_name_is_refused(name, tmp_path):
    assert "cannot name a vendor" in dlpatch("new-vendor", name, cwd=tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["cpu", "None"])
def test_a_name_in_use_is_refused(name, tmp_path):
    assert "is in use" in dlpatch("new-vendor", name, cwd=tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_left_alone_and_a_missing_parent_is_named(tmp_path):
    (tmp_path / "zeta_vendor").mkdir()
    assert "zeta_vendor exists already" in dlpatch("new-vendor", "zeta", cwd=tmp_path, code=2).stderr
    assert not list((tmp_path / "zeta_vendor").iterdir())
    done = dlpatch("new-vendor", "zeta", "--folder", "no/such", cwd=tmp_path, code=2)
    assert "Cannot make the folder no/such: No such file" in done.stderr
