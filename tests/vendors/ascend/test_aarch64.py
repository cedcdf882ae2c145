"""What `dlpatch install --dry-run` prints on an aarch64 host resolves there, from the real index."""

import re
import shutil
import sys

import pytest

from dlpatch.index.settings import read_settings
from dlpatch.releases.catalogue import load_matrix
from tests.support import processes

pytestmark = [pytest.mark.network, pytest.mark.long]

ON_A_BARE_ARM_HOST = """
import platform, sys, sysconfig
platform.machine, sysconfig.get_platform = lambda: "aarch64", lambda: "linux-aarch64"
from dlpatch.cli.main import main
from dlpatch.install import installer
installer.installed_versions = dict
sys.exit(main(sys.argv[1:]))
"""


def resolved(folder, lines, *options):
    """Returns the versions that uv chooses for aarch64. It takes only wheels, so no compiler is needed."""
    (folder / "wanted.txt").write_text("\n".join(lines))
    target = "--python-platform", "aarch64-manylinux_2_35", "--python", sys.executable
    command = shutil.which("uv"), "pip", "compile", *target, "--only-binary", ":all:", *options
    done = processes.run(*command, folder / "wanted.txt", timeout=600, **read_settings().uv_environment())
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", done.stdout))


@pytest.mark.parametrize("engine", load_matrix().engines)
def test_every_requirement_has_a_wheel_and_none_is_for_cuda(engine, tmp_path):
    arguments = "install", engine, "--vendor", "ascend", "--dry-run"
    plan = processes.python("-c", ON_A_BARE_ARM_HOST, *arguments, timeout=600)
    assert "no CPU build" not in "".join(re.findall("warning.*", plan.stderr))
    with_dependencies, _, alone = plan.stdout.partition("# without their dependencies:\n")
    # An engine without a wheel for the host is installed from another platform's.
    alone = alone.partition("# no wheel fits this host")[0]
    found = resolved(tmp_path, with_dependencies.splitlines())
    found |= resolved(tmp_path, alone.splitlines(), "--no-deps")
    assert not [name for name in found if name.startswith(("nvidia", "cuda"))]
    assert found["torch-npu"].startswith(found["torch"].partition("+")[0])
    assert {"decorator", "scipy", "xgrammar"} <= found.keys()
    assert engine in found or load_matrix().engines[engine].runs_without_compiled_files
