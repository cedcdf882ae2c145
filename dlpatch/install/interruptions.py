"""Finds the packages that an interrupted install has left in part. pip and uv take those for installed."""

import contextlib
import csv
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

__all__ = ["installing"]


@contextlib.contextmanager
def installing() -> Iterator[list[str]]:
    """Marks the environment until the block succeeds, and yields what an earlier install did not finish.

    Those packages lose their metadata, so that the installer takes them for absent.
    """
    folders = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}
    mark = min(folders) / ".dlpatch-installing"
    unfinished = []
    if mark.exists():
        for info in sorted(info for folder in folders for info in folder.glob("*.dist-info")):
            if info.stat().st_ctime_ns >= mark.stat().st_ctime_ns and not _is_whole(info):
                shutil.rmtree(info)
                unfinished.append(info.stem)
    else:
        with contextlib.suppress(OSError):  # The installer says why it cannot write there, or goes elsewhere.
            mark.touch()
    yield unfinished
    with contextlib.suppress(OSError):
        mark.unlink()


def _is_whole(info: Path) -> bool:
    # Both installers write INSTALLER after the package's own files.
    if not all((info / name).exists() for name in ("METADATA", "RECORD", "INSTALLER")):
        return False
    with (info / "RECORD").open(encoding="utf-8", newline="") as record:
        paths = [row[0] for row in csv.reader(record) if row and not row[0].endswith(".pyc")]
    return all((info.parent / path).exists() for path in paths)
