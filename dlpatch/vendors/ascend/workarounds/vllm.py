"""Patches for vLLM on Ascend."""

from dlpatch.packs.pack import Pack
from dlpatch.vendors.ascend.workarounds.collectives import declare_collectives

pack = Pack("ascend_vllm", engine="vllm")
declare_collectives(pack)
