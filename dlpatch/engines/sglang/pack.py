"""The adapter's pack. The modules in `patches` and `fixes` declare its patches."""

from dlpatch.packs.pack import Pack

__all__ = ["pack"]

pack = Pack("sglang", engine="sglang")
