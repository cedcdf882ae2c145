"""Writes small real packages into a temporary folder, and runs fresh interpreters that use them."""

import sys
import textwrap
from pathlib import Path

from tests.support import processes

ENGINE = {
    "toy/__init__.py": "from toy.ops import scale\n",
    "toy/ops.py": """
        LIMIT = 4

        def scale(x, factor=2):
            '''Scales.'''
            return x * factor

        class Layer:
            def forward(self, x):
                return x
    """,
    "toy/user.py": """
        from toy.ops import LIMIT, Layer, scale as rescale

        REGISTRY = {"scale": rescale}

        def run(x):
            return rescale(x)
    """,
    "toy/late.py": "def ping():\n    return 'ping'\n",
}

PLUS_ONE = """
@pack.wrap("toy.ops:scale", reason="Adds one.")
def plus_one(original, x, factor=2):
    return original(x, factor) + 1
"""

# What the scripts of every test may use.
HELPERS = """
import contextlib

@contextlib.contextmanager
def refused(*words):
    try:
        yield
    except Exception as error:
        import dlpatch
        if not isinstance(error, dlpatch.DlpatchError):
            raise
        assert all(word in str(error) for word in words), str(error)
    else:
        raise AssertionError("nothing was raised")

def records():
    import dlpatch
    return {patch.id: patch for patch in dlpatch.status().patches if patch.id.startswith(("acme", "other"))}

def states():
    return {name: patch.state for name, patch in records().items()}
"""


class Project:
    """Holds the engine `toy` 1.2.0, on the path of every interpreter that it starts."""

    def __init__(self, root: Path):
        self.root = root
        self.site = root / "site"
        self.write({**ENGINE, "helpers.py": HELPERS})
        self.distribution("toy", "1.2.0")

    def write(self, files, folder=None):
        for name, text in files.items():
            path = (folder or self.site) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))

    def distribution(self, name, version, **files):
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        extra = {f"{name}-0.dist-info/{file}.txt": text for file, text in files.items()}
        self.write({f"{name}-0.dist-info/METADATA": metadata, **extra})

    def pack(self, *declarations, name="acme", engine="toy", folder=None):
        header = f"import dlpatch\npack = dlpatch.Pack({name!r}, engine={engine!r})\n"
        self.write({f"{name}.py": header + "\n".join(map(textwrap.dedent, declarations))}, folder)

    def variables(self, **variables):
        """Returns what a process of this project gets beside the usual environment. None unsets one."""
        # The vendor is named, so that the tests hold on a machine with an accelerator.
        return {"PYTHONPATH": self.site, "DLPATCH_VENDOR": "cpu", **variables}

    def run(self, *command, **options):
        return processes.run(*command, cwd=self.root, **self.variables(**options))

    def python(self, script, *arguments, code=0, **variables):
        """Runs a script, which makes its own assertions and may use the helpers."""
        self.write({"script.py": "from helpers import *\n" + textwrap.dedent(script)}, self.root)
        return self.run(sys.executable, "script.py", *arguments, code=code, **variables)

    def dlpatch(self, *arguments, code=0, **variables):
        return self.run(sys.executable, "-m", "dlpatch", *arguments, code=code, **variables)
