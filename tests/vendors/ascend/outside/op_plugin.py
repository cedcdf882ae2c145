"""Fetches a test of Ascend/op-plugin and runs it on the simulator. It is also that run's pytest plugin."""

import os
import subprocess
import sys
import unittest
from xml.etree import ElementTree

from dlpatch.base.cache_dir import cache_folder
from tests.support import processes

#: Any address or path that git can fetch from.
REPOSITORY = os.environ.get("OP_PLUGIN_REPOSITORY") or "https://github.com/Ascend/op-plugin"
#: On the branch 7.3.0, of torch_npu 2.9.0.
COMMIT = "b3065ed3ed174b08b7ecfcc564c0c464fb91fd13"


def fetched(name):
    """Returns the path of a file of `test/test_custom_ops`, in the cache."""
    folder = cache_folder("tests", f"op-plugin-{COMMIT}")
    folder.mkdir(parents=True, exist_ok=True)

    def git(*arguments):
        result = subprocess.run(
            ["git", "--git-dir", folder / "git", *arguments], capture_output=True, check=False
        )
        assert not result.returncode, f"{result.stderr.decode()}OP_PLUGIN_REPOSITORY can name a mirror."
        return result.stdout

    if not (folder / name).exists():
        git("init", "--bare")
        git("fetch", "--depth=1", REPOSITORY, COMMIT)
        (folder / name).write_bytes(git("show", f"{COMMIT}:test/test_custom_ops/{name}"))
    return folder / name


def outcomes(name, tests, scratch, chip="A2"):
    """Runs those tests of a file. Returns what went wrong in each, or None. The counts go to `scratch`."""
    path, report = fetched(name), scratch / "report.xml"
    selection = f"OUTSIDE_TESTS={' '.join(tests)}"
    processes.dlpatch(
        *("run", "--vendor", "ascend", "--simulate", "--chip", chip, "--cann", "9", "--", "env", selection),
        *(sys.executable, "-m", "pytest", "-p", __name__, "-p", "no:cacheprovider", "-c", os.devnull),
        *(f"--rootdir={path.parent}", f"--junitxml={report}", str(path)),
        cwd=processes.ROOT,
        timeout=900,
        code=None,
        TORCH_DEVICE_BACKEND_AUTOLOAD=None,
        DLPATCH_SIMULATOR_OPTIONS=f"memory=8,counts={scratch / 'counts'}",
    )
    cases = ElementTree.parse(report).iter("testcase")
    return {case.get("name"): next((part.get("message") for part in case), None) for case in cases}


def pytest_configure():
    # op-plugin switches some tests off because its own CI has an older CANN.
    unittest.skip = lambda reason: lambda test: test


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.name in os.environ["OUTSIDE_TESTS"].split()]
