"""The pack that runs lmdeploy's PyTorch engine on the active vendor."""

from dlpatch.packs.pack import Pack

__all__ = ["pack"]

pack = Pack("lmdeploy", engine="lmdeploy")
