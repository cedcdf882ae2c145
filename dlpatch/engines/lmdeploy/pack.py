"""The pack that runs lmdeploy's PyTorch engine on the active vendor."""

from dlpatch import Pack
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas

__all__ = ["pack"]

pack = Pack("lmdeploy", engine="lmdeploy")
declare_torchvision_schemas(pack)
