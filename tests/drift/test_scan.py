"""`dlpatch scan` tells what an upgrade breaks in a plugin that has no pack and no lock."""

import json

import pytest

from tests.support.workshop import Workshop, write_files

OLD = """
    from abc import ABC, abstractmethod
    def moves(): ...
    def leaves(): ...
    def grows(a): ...
    def rewritten(a): return a
    def stays(a): ...
    class Config:
        size: int = 1
    class Made:
        def __init__(self, a): ...
    class Base(ABC):
        def run(self, a): ...
        def hook(self): ...
        def config(self) -> Config: ...
"""
NEW = """
    from abc import ABC, abstractmethod
    def grows(a, b): ...
    def rewritten(a): return -a
    def stays(a): ...
    class Config:
        width: int = 1
    class Made:
        def __init__(self, a, b=0): ...
    class Base(ABC):
        def run(self, a, b): ...
        def config(self) -> Config: ...
        @abstractmethod
        def close(self): ...
"""
# Each comment gives the level and the kind of the finding on its line.
PLUGIN = """
    import wrapt
    from unittest import mock
    import toy.core
    from toy import core as engine
    from toy.core import Base, Config, Made, grows, stays
    from toy.core import moves  # error import
    from toy.core import leaves  # error import
    from toy.core import never_existed
    try:
        from toy.core import leaves as optional  # note import
    except ImportError:
        optional = None
    if toy.__version__ < "2":
        from toy.core import leaves as older  # note import

    def ours(a): ...
    toy.core.grows = ours  # error patch
    engine.rewritten = ours  # note patch
    engine.stays = ours
    setattr(engine, "leaves", ours)  # error patch
    mock.patch("toy.core.leaves", ours)  # error patch
    wrapt.wrap_function_wrapper("toy.core", "Base.hook", ours)  # error patch

    class Ours(Base):  # error abstract
        def run(self, a): ...  # error override
        def hook(self): ...  # error override
        def size(self):
            return self.config().size  # error member

    class Own(Made):
        def __init__(self, a):  # note override
            super().__init__(a)

    Own(1)

    def use(config: Config):
        for name in ["size"]:
            if hasattr(config, name):  # note member
                setattr(config, name, 0)  # note member
        grows(1)  # error call
        stays(1, 2, 3)
        return config.size  # error member
"""


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("scan"))
    old, new = shop.wheel("1.0", OLD), shop.wheel("2.0", NEW, elsewhere="def moves(): ...")

    def scan(files, *options, new=new):
        folder = write_files(tmp_path_factory.mktemp("plugin"), files)
        return shop.dlpatch("scan", folder, old, new or old, *options)

    return scan


def test_each_breakage_is_found_at_its_line_and_nothing_else(scan):
    done = scan({"plugin/__init__.py": "raise SystemExit('imported')", "plugin/a.py": PLUGIN}, "--json")
    findings = json.loads(done.stdout)["findings"]
    lines = enumerate(PLUGIN.splitlines(), 1)
    assert {(f["line"], f"{f['level']} {f['kind']}") for f in findings} == {
        (number, line.partition("# ")[2]) for number, line in lines if "#" in line
    }
    assert done.returncode == 1 and all(finding["file"].endswith("plugin/a.py") for finding in findings)
    assert {finding["moved_to"] for finding in findings} == {None, "toy.elsewhere:moves"}
    assert [f["diff"].splitlines()[-1] for f in findings if f["diff"]] == ["+    return -a"]


def test_only_what_differs_between_the_releases_counts(scan):
    done = scan({"a.py": PLUGIN}, new=None)
    assert done.returncode == 0 and "0 errors and 0 notes in 1 file" in done.stdout


def test_a_module_that_is_imported_only_for_some_versions_gets_notes(scan):
    package = "import toy\nIS_OLD = toy.__version__ < '2'\nif IS_OLD:\n    from plugin import old"
    done = scan({"plugin/__init__.py": package, "plugin/old.py": "from toy.core import leaves"})
    assert done.returncode == 0 and "0 errors and 1 note" in done.stdout


def test_notes_alone_exit_with_0(scan):
    done = scan({"a.py": "import toy.core\ndef ours(a): ...\ntoy.core.rewritten = ours"})
    assert done.returncode == 0 and "a.py:3: note: patch toy.core:rewritten" in done.stdout


def test_a_file_that_does_not_parse_is_named_and_the_rest_is_scanned(scan):
    done = scan({"bad.py": "def (", "good.py": "\ufefffrom toy.core import leaves\r\n"}, "--github")
    assert done.returncode == 2 and "bad.py was not scanned" in done.stderr
    assert "good.py,line=1,title=toy 2.0%3A import toy.core%3Aleaves::it is gone" in done.stdout


def test_a_folder_without_python_is_an_error(scan):
    done = scan({"README": ""})
    assert done.returncode == 2 and "holds no Python file" in done.stderr
