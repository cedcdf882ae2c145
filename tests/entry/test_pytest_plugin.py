import sys

import pytest

from tests.support.project import PLUS_ONE

PONG = '@pack.replace("toy.late:ping", reason="r")\ndef pong(): return "pong"'


def run_pytest(project, source, *options, code=0, **variables):
    project.write({"test_it.py": source, "pytest.ini": "[pytest]"}, project.root)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-p", "_dlpatch_entry.pytest_plugin"]
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return project.run(*command, "test_it.py", *options, code=code, **variables).stdout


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


def test_packs_that_a_test_does_not_name_stay_off(project):
    """Nothing but the plugin imports dlpatch here, and the packs come from DLPATCH_PACKS."""
    project.write({"second.py": ""})
    project.pack(PLUS_ONE)
    project.pack(PONG, name="other")
    project.pack('pack.add("second:f", reason="r")(print)', name="third", engine="second")
    source = """
        def test_it(apply_pack):
            apply_pack("acme")
            import second, toy.late
            assert (toy.scale(1), toy.late.ping(), hasattr(second, "f")) == (3, "ping", False)
    """
    assert "1 passed" in run_pytest(project, source, DLPATCH_PACKS="acme,other,third")


def test_an_adapter_comes_with_the_patches_in_its_folders(project):
    project.write({"lmdeploy/__init__.py": "1 / 0"})
    source = """
        def test_it(apply_pack):
            ids = {patch.id for patch in apply_pack("lmdeploy", vendor="none").patches}
            assert "lmdeploy.isolate_cached_prefill" in ids
    """
    assert "1 passed" in run_pytest(project, source, DLPATCH_VERSIONS="lmdeploy=0.18.0")
