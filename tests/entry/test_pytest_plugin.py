import sys

import pytest

from tests.support.project import PLUS_ONE

PONG = '@pack.replace("toy.late:ping", reason="r")\ndef pong(): return "pong"'


def run_pytest(project, source, *options, code=0):
    project.write({"test_it.py": source, "pytest.ini": "[pytest]"}, project.root)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-p", "_dlpatch_entry.pytest_plugin"]
    return project.run(*command, "test_it.py", *options, code=code, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout


def test_a_pack_is_applied_for_its_test_only(project):
    project.pack(PLUS_ONE)
    project.pack(PONG, name="other")
    source = """
        import pytest, acme, toy.late

        def behaviour(): return toy.scale(1), toy.late.ping()

        def test_before(): assert behaviour() == (2, "ping")

        @pytest.mark.dlpatch(acme.pack)
        def test_marked(): assert behaviour() == (3, "ping")

        def test_fixture(apply_pack):
            assert [p.id for p in apply_pack("other").patches if p.state == "applied"] == ["other.pong"]
            assert behaviour() == (2, "pong")
            apply_pack("acme")
            assert behaviour() == (3, "pong")

        def test_after(): assert behaviour() == (2, "ping")
    """
    assert "4 passed" in run_pytest(project, source)


@pytest.mark.parametrize("child", ["pass", "import toy.late; toy.late.ping()"])
def test_a_patch_that_no_process_calls_fails_the_run(project, child):
    project.pack(PLUS_ONE, PONG)
    source = f"""
        import subprocess, sys, pytest, toy.late

        @pytest.mark.dlpatch("acme")
        def test_it():
            assert toy.scale(1) == 3
            subprocess.run([sys.executable, "-c", {child!r}], check=True)
    """
    output = run_pytest(project, source, "--dlpatch-require-calls", code=1 if child == "pass" else 0)
    assert ("acme.pong (toy.late:ping)" in output) == (child == "pass") and "acme.plus_one" not in output
