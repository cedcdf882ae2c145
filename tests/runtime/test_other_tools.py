"""Patches apply beside real tools that have an import hook or a `sitecustomize` of their own."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.project import PLUS_ONE

HOOKS = {
    "beartype": "from beartype.claw import beartype_package; beartype_package('toy')",
    "typeguard": "import typeguard; typeguard.install_import_hook('toy')",
}
TYPED = {"toy/ops.py": "def scale(x: int, factor: int = 2):\n    return x * factor\n"}
CHECK = "import toy.ops; assert toy.ops.scale(1) == 3"
SCRIPTS = Path(sysconfig.get_path("scripts"))


@pytest.fixture(autouse=True)
def pack(project):
    project.write(TYPED)
    project.pack(PLUS_ONE)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("tool", HOOKS)
def test_both_hooks_have_their_effect(project, tool, is_first):
    pytest.importorskip(tool, reason="Only the dev group has it.")
    steps = [HOOKS[tool], "import acme, dlpatch; dlpatch.apply('toy')"]
    project.python(
        "\n".join([*(steps if is_first else reversed(steps)), CHECK])
        + "\nimport pytest\nwith pytest.raises(Exception, match='int'): toy.ops.scale('text')"
    )


def test_a_hook_of_wrapt_on_a_target_still_runs_and_nothing_is_imported_early(project):
    project.python(f"""
        import sys, wrapt
        seen = []
        wrapt.register_post_import_hook(seen.append, "toy.ops")
        import acme, dlpatch
        dlpatch.apply("toy")
        assert "toy" not in sys.modules
        {CHECK}
        assert seen == [toy.ops]
    """)


def test_pytest_may_rewrite_the_engines_assertions(project):
    conftest = "import pytest, acme\npytest.register_assert_rewrite('toy')"
    test = f"def test():\n    {CHECK}\n    assert '@pytest_ar' in vars(toy.ops)"
    project.write({"conftest.py": conftest, "test_it.py": test}, project.root)
    project.run(sys.executable, "-m", "pytest", "-q", "test_it.py")


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize("tool", ["opentelemetry-instrument", "coverage"])
def test_a_launcher_around_or_inside_dlpatch_run(project, tool, is_outside):
    if not (SCRIPTS / tool).exists():
        pytest.skip("Only the dev group has it.")
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHECK!r}], check=True)"
    project.write({"main.py": f"{CHECK}\n{child}"}, project.root)
    launcher = [SCRIPTS / tool, "run" if tool == "coverage" else sys.executable]
    ours = ["-m", "dlpatch", "run", "--"]
    command = [*launcher, *ours, sys.executable] if is_outside else [sys.executable, *ours, *launcher]
    exporters = {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}
    project.run(*command, "main.py", DLPATCH_PACKS="acme", **exporters)


@pytest.mark.parametrize("kept", [os.pathsep + "$PYTHONPATH", os.pathsep + "site"])
def test_a_sitecustomize_that_hides_ours_loses_no_patch(project, kept):
    project.write({"agent/sitecustomize.py": "print('agent')", "main.py": CHECK}, project.root)
    launcher = f'PYTHONPATH="agent{kept}" exec "$0" main.py'
    done = project.dlpatch("run", "--", "sh", "-c", launcher, sys.executable, DLPATCH_PACKS="acme")
    assert done.stdout == "agent\n"
