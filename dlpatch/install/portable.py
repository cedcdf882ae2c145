"""Makes copies of official wheels that hold no compiled file, and so run on any host."""

import base64
import csv
import hashlib
import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from dlpatch.index.client import Index, Link
from dlpatch.index.download import copy_members
from dlpatch.index.wheels import is_compiled

__all__ = ["TORCHVISION_ADDITION", "portable_torchvision", "portable_wheel"]

TORCHVISION_ADDITION = b"""

# Added by `dlpatch install`. This copy has no compiled operators, and torchvision's import needs two schemas.
for _name in ("nms", "qnms"):
    if not hasattr(torch.ops.torchvision, _name):
        _schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{_name}", _schema)
"""


def portable_torchvision(index: Index, link: Link, folder: Path) -> Path:
    """Writes a torchvision that imports beside any build of torch. Its version ends in `+portable`."""
    version = f"{link.version.public}+portable"
    return portable_wheel(index, link, folder, version, {"torchvision/extension.py": TORCHVISION_ADDITION})


def portable_wheel(
    index: Index,
    link: Link,
    folder: Path,
    version: str | None = None,
    additions: Mapping[str, bytes] | None = None,
) -> Path:
    """Writes the copy, perhaps under another version and with `additions` at the ends of some files."""
    project, official_version = link.filename.split("-")[:2]
    version = version or official_version
    partial, path = folder / f"{project}.zip", folder / f"{project}-{version}-py3-none-any.whl"
    copy_members(index, link, lambda name: not is_compiled(name) and not name.endswith("/"), partial)
    info_folder, record = f"{project}-{version}.dist-info", io.StringIO()
    with zipfile.ZipFile(partial) as official, zipfile.ZipFile(path, "w") as wheel:
        for info in official.infolist():
            name = re.sub(r"^[^/]+\.dist-info(?=/)", info_folder, info.filename)
            content = official.read(info) + (additions or {}).get(name, b"")
            if name == f"{info_folder}/WHEEL":
                content = re.sub(rb"(?m)(^Tag: .*\n)+", b"Tag: py3-none-any\n", content)
            if name == f"{info_folder}/METADATA":
                content = re.sub(rb"(?m)^Version: .*$", f"Version: {version}".encode(), content, count=1)
            if name != f"{info_folder}/RECORD" and not content.startswith(b"\x7fELF"):
                checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                csv.writer(record).writerow([name, f"sha256={checksum}", len(content)])
                wheel.writestr(name, content)
        wheel.writestr(f"{info_folder}/RECORD", f"{record.getvalue()}{info_folder}/RECORD,,\r\n")
    return path
