"""Tools and the command line import dlpatch without patching anything."""

import sys

import pytest

from tests.support.project import PLUS_ONE


def test_nothing_is_patched_until_apply(project):
    project.write({"second.py": ""})
    project.pack(PLUS_ONE)
    project.pack('pack.add("second:f", reason="r")(print)', name="other", engine="second")
    project.python("""
        import os, sys, toy, _dlpatch_entry
        before = dict(os.environ), list(sys.meta_path)
        _dlpatch_entry.passive_import()
        import acme, other, dlpatch
        assert toy.scale(1) == 2 and (dict(os.environ), sys.meta_path) == before
        dlpatch.apply("toy")
        import second
        assert toy.scale(1) == 3 and not hasattr(second, "f")
    """)


def test_it_changes_nothing_after_a_plain_import(project):
    project.pack(PLUS_ONE)
    project.python("""
        import acme, _dlpatch_entry
        _dlpatch_entry.passive_import()
        import toy
        assert toy.scale(1) == 3
    """)


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        (["-m", "dlpatch"], 2),
        (["-mdlpatch"], 2),
        (["bin/dlpatch"], 2),
        (["bin/dlpatch_tool"], 3),
        (["-m", "tool.main"], 3),
        (["-m", "tool.main", "-m", "dlpatch"], 3),
    ],
    ids=str,
)
def test_only_the_command_line_is_taken_for_a_tool(project, arguments, result):
    project.pack(PLUS_ONE, "import atexit\natexit.register(lambda: print(__import__('toy').scale(1)))")
    script = "from dlpatch.cli.main import main\nmain(['status'])"
    project.write({"bin/dlpatch": script, "bin/dlpatch_tool": script}, project.root)
    project.write({"tool/__init__.py": "import dlpatch", "tool/main.py": ""})
    output = project.run(sys.executable, *arguments, "status", DLPATCH_PACKS="acme").stdout
    assert output.splitlines()[-1] == str(result)
