"""Gives tests the torchvision that a plain `pip install` leaves beside a CPU torch."""

import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

# `dlpatch install` ends the file with lines that begin so.
_ADDITION = b"# Added by `dlpatch install`"


@contextmanager
def official_torchvision():
    """Yields a folder for `sys.path`, whose torchvision lacks what `dlpatch install` adds."""
    installed = Path(find_spec("torchvision").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "torchvision")).mkdir()
        for path in installed.iterdir():
            if path.name == "extension.py":
                (copy / path.name).write_bytes(path.read_bytes().partition(_ADDITION)[0])
            elif path.name != "__pycache__":
                (copy / path.name).symlink_to(path)
        yield folder
