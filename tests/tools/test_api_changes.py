"""The comparison with an earlier revision reports documented names, and only those."""

import pytest

from tests.support.processes import run
from tools.api_changes import breaking_changes

SOURCE = """
class Pack:
    def wrap(self, target): ...
    def internal(self): ...
def apply(engine=None): ...
def helper(): ...
"""


@pytest.mark.parametrize(
    ("old", "new", "reported"),
    [
        ("internal", "renamed", None),
        ("helper", "renamed", None),
        ("engine=None", "engine=None, vendor=None", None),
        ("target", "renamed", "Pack.wrap"),
        ("def wrap", "def renamed", "Pack.wrap"),
        ("engine=None", "engine", "apply"),
    ],
)
def test_only_a_break_of_a_documented_name_is_reported(tmp_path, old, new, reported):
    package = tmp_path / "dlpatch"
    package.mkdir()
    (package / "__init__.py").write_text(
        "from dlpatch.inner import Pack, apply\n__all__ = ['Pack', 'apply']\n"
    )
    (package / "inner.py").write_text(SOURCE)
    (tmp_path / "README.md").write_text("Call `apply()` and `Pack().wrap`. A helper is internal.\n")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "First"]):
        run(*git, *command)
    (package / "inner.py").write_text(SOURCE.replace(old, new))
    names = {change.partition(":")[0] for change in breaking_changes("HEAD", tmp_path)}
    assert names == ({f"dlpatch.inner.{reported}"} if reported else set())
