"""Installs the example vendor into a folder of its own, with no network and no installer."""

import shutil
import zipfile
from pathlib import Path

from tests.support.processes import ROOT, python

SOURCE = ROOT / "examples" / "acme_vendor"


def install_example(folder: Path, project: Path = SOURCE) -> Path:
    """Builds its wheel and unpacks it. Returns the folder to put on PYTHONPATH."""
    source = shutil.copytree(project, folder / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    python("-c", build, cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def announce_vendor(folder, name, module):
    """Makes `module.vendor` known to every Python that has `folder` and the checkout on its path."""
    metadata = folder / f"{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[dlpatch.vendors]\n{name} = {module}:vendor\n")
