"""The adapter's pack. Each module of `patches` declares the patches of one concern."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch import Pack
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas

Original = Callable[..., Any]

pack = Pack("sglang", engine="sglang")

declare_torchvision_schemas(pack)
