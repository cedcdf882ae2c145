"""The reader resolves a name from source as Python resolves it at run time."""

import importlib
import inspect
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from dlpatch.drift.source import signatures
from dlpatch.drift.source.files import FolderFiles
from dlpatch.drift.source.reader import Reader
from tests.support.processes import ROOT, run
from tests.support.workshop import write_files

F = "def f(a, b=1): return a\n"


@pytest.fixture
def read(tmp_path_factory):
    def read(path, core, **modules):
        files = {f"toy/{name.replace('_slash_', '/')}.py": text for name, text in modules.items()}
        root = write_files(
            tmp_path_factory.mktemp("toy"), {"toy/__init__.py": "", "toy/core.py": core, **files}
        )
        reader, seam = Reader(FolderFiles([root]), "toy"), f"toy.core:{path}"
        return SimpleNamespace(**asdict(reader.read(seam)), code=reader.code(seam))

    return read


@pytest.mark.parametrize(
    ("core", "modules"),
    [
        ("from toy.impl import f", {"impl": F}),
        ("from .impl import g as f", {"impl": "def g(a, b=1): return a"}),
        ("from .middle import *", {"middle": "from .impl import *", "impl": F}),
        ("from .impl import *", {"impl": "__all__ = ['x']\n__all__ += ['f']\n" + F}),
        (F + "from .impl import *", {"impl": "__all__ = ['x']\nx = f = 1"}),
        ("def f(): pass\nfrom .impl import *", {"impl": F}),
        ("from . import impl\nf = impl.f", {"impl": F}),
        ("import toy.impl\nf = toy.impl.f", {"impl": F}),
        ("from toy.space.impl import f", {"space_slash_impl": F}),
        ("from ...toy import nothing\n" + F, {}),
        ("def g(a, b=1): return a\nf = g\ndef g(): pass", {}),
        ("class C:\n def f(a, b=1): return a\nf = C.f", {}),
        ("import sys\nif sys.platform:\n " + F, {}),
        ("try:\n " + F + "except Exception:\n pass", {}),
        ("try:\n from .gone import f\nexcept ImportError:\n from .impl import f", {"impl": F}),
        ("@overload\ndef f(a): ...\n" + F, {}),
        ("def g(a, b=1): return a\nglobals()['f'] = g", {}),
        ("if TYPE_CHECKING:\n from .impl import f\nelse:\n def __getattr__(name): ...", {"impl": F}),
        ("from .impl import *\nfrom .other import *", {"impl": "from .core import *\n" + F, "other": ""}),
        ('def f(a: int, b: "str" = 0x1,) -> int:\n    """Doc."""\n    # Why.\n    return (\n a)', {}),
    ],
)
def test_it_is_the_same_function_however_it_is_reached(read, core, modules):
    plain, reading = read("f", F), read("f", core, **modules)
    assert (reading.signatures, reading.code) == (("def(a, b=1)",), plain.code)


@pytest.mark.parametrize(
    ("path", "core", "modules"),
    [
        ("f", "", {}),
        ("f", F + "del f", {}),
        ("f", "from .impl import f", {"impl": "from .core import f"}),
        ("f", "from .impl import *", {"impl": "__all__ = []\n" + F}),
        ("_f", "from .impl import *", {"impl": "def _f(): pass"}),
        ("f", "if TYPE_CHECKING:\n from .impl import f", {"impl": F}),
        ("f", "if __name__ == '__main__':\n " + F, {}),
        ("f", "def outer():\n " + F, {}),
        ("C.f", "from abc import ABC\nclass C(ABC): pass", {}),
    ],
)
def test_missing(read, path, core, modules):
    assert read(path, core, **modules).state == "missing"


@pytest.mark.parametrize(
    ("path", "core", "reason"),
    [
        ("f", "def __getattr__(name): ...", "makes names at run time"),
        ("f", "for name in 'f':\n globals()[name] = print", "makes names at run time"),
        ("f", "import sys\nsetattr(sys.modules[__name__], 'f', print)", "makes names at run time"),
        ("f", "from numpy import *", "from numpy import *"),
        ("f", "def f(:", "cannot parse toy/core.py"),
        ("f", "x = '\0'", "cannot parse toy/core.py"),
        ("C.f", "import torch\nclass C(torch.nn.Module): pass", "inherited from torch.nn.Module"),
        ("C.f", "class C(make()): pass", "inherited from make()"),
        ("C.f", "class C(C): pass", "inherited from C"),
        ("thing.f", "thing = make()", "made at run time"),
        ("f", "f = " + "1+" * 3000 + "1", "cannot"),
    ],
    ids=lambda value: value[:30],
)
def test_unresolved(read, path, core, reason):
    reading = read(path, core)
    assert reading.state == "unresolved"
    assert reason in reading.reason


def test_a_compiled_module_is_unresolved(tmp_path):
    write_files(tmp_path, {"toy/core.py": "from ._C import f", "toy/_C.abi3.so": ""})
    assert Reader(FolderFiles([tmp_path]), "toy").read("toy.core:f").reason == "toy._C is a compiled module"


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("f", F, "@cache\n" + F),
        ("f", "def f(): return 1", "def f(): return 1.0"),
        ("f", "def f(): return None", "def f(): return"),
        ("f", "def f():\n if a:\n  b()\n c()", "def f():\n if a:\n  b()\n  c()"),
        ("f", "def f(): return {**a, b: c}", "def f(): return {b: a, **c}"),
        ("X", "X = env('A', 'true')", "X = env('A', 'false')"),
        ("X", "X = {}\nX['a'] = 1", "X = {}\nX['a'] = 2"),
        ("X", "X = []\nX.append(1)", "X = []"),
        ("X", "if a:\n X = 1\nelse:\n X = 2", "if b:\n X = 1\nelse:\n X = 2"),
        ("f", "def g(): return 1\nf = jit(g)", "def g(): return 2\nf = jit(g)"),
        ("C.size", "class C:\n size: int = 1", "class C:\n size: int = 2"),
        ("C.f", "class C:\n def f(s): return 1", "class C:\n def f(s): return 1\nC.f = lambda s: 2"),
        ("torch", "import torch", "import paddle as torch"),
    ],
)
def test_other_code_has_another_hash(read, path, old, new):
    before, after = read(path, old), read(path, new)
    assert before.signatures == after.signatures
    assert before.code != after.code


def test_a_property_has_its_getters_signature(read):
    source = "class C:\n @property\n def x(self): return 1\n @x.setter\n def x(self, value): pass"
    assert read("C.x", source).signatures == ("def(self)",)


def test_definitions_that_differ_by_branch_are_all_kept(read):
    source = "if fast:\n def f(a): pass\nelse:\n async def f(a, /, *b, c=2, **d): pass"
    assert read("f", source).signatures == ("def(a)", "async def(a, /, *b, c=2, **d)")


CLASSES = """
    import dataclasses
    from dataclasses import KW_ONLY, InitVar, dataclass, field
    from typing import ClassVar, Generic, NamedTuple, TypeVar

    class Top:
        def __init__(self, top): ...
        def step(self, top): ...
    class Left(Top): ...
    class Right(Top, Generic[TypeVar("T")]):
        def __init__(self, right=2): ...
        def step(self, right): ...
    class Diamond(Left, Right):
        class Inner(Top): ...
    class Bare: ...
    class New:
        def __new__(cls, a, *, b=3): ...
    class Pair(NamedTuple):
        a: int
        b: int = 0

    @dataclass
    class Base:
        a: int
        b: str = "x"
        shared: ClassVar[int] = 0
        plain = 1
    @dataclasses.dataclass(frozen=False)
    class Child(Base):
        c: InitVar[int] = 3
        hidden: int = field(init=False, default=0)
        late: int = field(default=4, kw_only=True)
        b: str = "y"
        d: int = field(default=5)
        _: KW_ONLY
        e: int
    class Undecorated(Base):
        ignored: int = 0
    @dataclass(kw_only=True)
    class Keywords(Base):
        z: int
"""


@pytest.mark.parametrize(
    "path",
    [
        "Diamond",
        "Diamond.step",
        "Diamond.Inner",
        "Bare",
        "New",
        "Pair",
        "Base",
        "Child",
        "Child.__init__",
        "Undecorated",
        "Keywords",
    ],
)
def test_signatures_of_classes_and_inherited_methods_are_pythons(tmp_path, monkeypatch, path):
    write_files(tmp_path, {"toy_classes.py": CLASSES})
    monkeypatch.syspath_prepend(tmp_path)
    found = importlib.import_module("toy_classes")
    del sys.modules["toy_classes"]
    for name in path.split("."):
        found = getattr(found, name)
    expected = [p.replace(annotation=p.empty) for p in inspect.signature(found).parameters.values()]
    (written,) = Reader(FolderFiles([tmp_path]), "toy_classes").read(f"toy_classes:{path}").signatures
    assert str(signatures.read(written)) == str(inspect.Signature(expected))


def test_an_engines_own_dataclass_decorator_is_followed(read):
    decorator = "@dataclass_transform()\ndef config(cls): ..."
    source = "from .utils import config\n@config\nclass C:\n a: list = field(default_factory=list)"
    assert read("C", source, utils=decorator).signatures == ("class(a=list())",)


SPELLED_DIFFERENTLY_BY_PYTHONS = """
    class C(Base, metaclass=M):
        x: int
        def f(self, a=lambda: 0, b=f"{x!r:>{w}} {y['k']}", c=(1,), d=u"\\U0001fae0",
              e=x[1, 2], g=-1e999):
            for (i, j) in z:
                print(f"a" "b" f"{i:{j}}{{}}" f"", f"{i=}", f"{i:}", *j, **{})
            match a:
                case [1, *rest] | {"k": None}: pass
            async def inner(*, k=None): return [x async for x in (yield)]
"""
RECORDED = (
    "431f0fccd99d def(self, a=expression_29753646, b=expression_87dbe99a, c=(1,), d=expression_d6f57e4c, "
    "e=expression_5266726c, g=-1e309)"
)


def other_pythons():
    names = [f"python3.{minor}" for minor in range(10, 15) if minor != sys.version_info.minor]
    found = [shutil.which(name) for name in names] + sorted(
        Path.home().glob(".pyenv/versions/3.1[0-4].*/bin/python")
    )
    return [python for python in found if python and run(python, "-c", "", code=None).returncode == 0]


@pytest.mark.slow
def test_hashes_and_signatures_are_the_same_on_every_python(tmp_path):
    """The expected line is recorded, so that a machine with only one Python also tests it."""
    write_files(tmp_path, {"toy.py": SPELLED_DIFFERENTLY_BY_PYTHONS})
    script = f"""
import sys, types
sys.modules["dlpatch"] = package = types.ModuleType("dlpatch")  # without its requirements
package.__path__ = [{str(ROOT / "dlpatch")!r}]
from pathlib import Path
from dlpatch.drift.source.files import FolderFiles
from dlpatch.drift.source.reader import Reader
reader = Reader(FolderFiles([Path({str(tmp_path)!r})]), "toy")
print(reader.code("toy:C"), *reader.read("toy:C.f").signatures)
"""
    lines = {
        str(python): run(python, "-c", script).stdout.strip() for python in [sys.executable, *other_pythons()]
    }
    assert lines == dict.fromkeys(lines, RECORDED)
