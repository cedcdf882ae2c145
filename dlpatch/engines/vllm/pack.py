"""The pack that runs vLLM on the active vendor. The modules of `patches` and `fixes` add to it."""

from dlpatch.packs.pack import Pack

__all__ = ["pack"]

pack = Pack("vllm", engine="vllm")
