"""Checkpoints and transformers' answers are kept between runs, under a key made from their content."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlpatch-tests"


def content_key(*parts) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:16]


def stored(path: Path, write) -> Path:
    """Return `path`, a file or folder, first made by `write(draft)` if need be. Runs may overlap."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts = Path(tempfile.mkdtemp(dir=path.parent))
        try:
            write(drafts / path.name)
            (drafts / path.name).rename(path)
        except OSError:
            if not path.exists():
                raise
        finally:
            shutil.rmtree(drafts)
    return path
