"""Refuses GGUF checkpoints, before an engine's loaders fail on them for reasons of their own."""

from __future__ import annotations

import os
import re
from pathlib import Path

from dlpatch.engines.shared.support import Support

__all__ = ["refuse_gguf"]

# A file on a model hub, or `owner/repository:Q4_K_M`.
_REMOTE = re.compile(r".*\.gguf|[\w.-]+/[\w.-]+:(\w+-)?(I?Q|TQ|B?F|MXFP)\d\w*", re.IGNORECASE)


def refuse_gguf(support: Support, model: str | os.PathLike[str]) -> None:
    """Raises `UnsupportedError` if `model` names a GGUF file, or a folder that has only such a model."""
    if _is_gguf(Path(model)):
        support.refuse(
            f"the GGUF checkpoint {model}", "Use the model's safetensors checkpoint: 16-bit, W8A8 or AWQ."
        )


def _is_gguf(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.gguf")) and not any([*path.glob("*.safetensors"), *path.glob("*.bin")])
    if path.is_file():
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return _REMOTE.fullmatch(str(path)) is not None
