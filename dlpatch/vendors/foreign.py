"""Accelerators that the engines serve on their own, found without torch."""

from __future__ import annotations

import glob
import os
import re

from dlpatch.base.modules import locate
from dlpatch.errors import VendorError

__all__ = ["native_accelerator", "torch_build"]

DEVICES = "/dev"


def native_accelerator() -> str | None:
    """Names such an accelerator. Raises `VendorError` for an NVIDIA GPU that torch cannot use."""
    if _has_nodes("nvidia[0-9]*") and _is_visible("CUDA_VISIBLE_DEVICES"):
        if torch_build() not in (None, "cuda"):
            raise VendorError(
                "This machine has an NVIDIA GPU, but its torch was built without CUDA. "
                "Install a CUDA build of torch, or set DLPATCH_VENDOR=cpu to use the CPU."
            )
        return "an NVIDIA GPU"
    # Integrated graphics have these nodes too, so they count only beside a torch that was built for them.
    if _has_nodes("dxg") and os.path.exists("/usr/lib/wsl/lib/libcuda.so.1") and torch_build() == "cuda":
        return "an NVIDIA GPU" if _is_visible("CUDA_VISIBLE_DEVICES") else None
    if _has_nodes("kfd") and _is_visible("HIP_VISIBLE_DEVICES") and torch_build() == "hip":
        return "an AMD GPU"
    if _has_nodes("dri/renderD*") and torch_build() == "xpu":
        return "an Intel GPU"
    if (_has_nodes("accel/accel*") or _has_nodes("hl[0-9]*")) and locate("habana_frameworks"):
        return "an Intel Gaudi"
    if (_has_nodes("accel[0-9]*") or _has_nodes("vfio/[0-9]*")) and locate("libtpu"):
        return "a TPU"
    return None


def _has_nodes(pattern: str) -> bool:
    return bool(glob.glob(os.path.join(DEVICES, pattern)))


def _is_visible(variable: str) -> bool:
    return os.environ.get(variable, "0").strip() not in ("", "-1")


def torch_build() -> str | None:
    """Returns `cuda`, `hip`, `xpu` or `cpu`, or None if torch is not installed."""
    origin = getattr(locate("torch.version"), "origin", None)
    if origin is None:
        return None
    with open(origin, encoding="utf-8") as file:
        found = re.search(r"""^(cuda|hip|xpu)\b[^=\n]*=\s*['"]\w""", file.read(), re.MULTILINE)
    return found.group(1) if found else "cpu"
