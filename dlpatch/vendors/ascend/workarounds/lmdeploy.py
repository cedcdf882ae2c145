"""Patches for lmdeploy on Ascend."""

from dlpatch.packs.pack import Pack
from dlpatch.vendors.ascend.workarounds.collectives import declare_collectives

pack = Pack("ascend_lmdeploy", engine="lmdeploy")
declare_collectives(pack)
