"""The pack that runs lmdeploy's PyTorch engine on the active vendor."""

from dlpatch import Pack
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas

__all__ = ["pack"]

pack = Pack("lmdeploy", engine="lmdeploy")
declare_torchvision_schemas(pack)

from dlpatch.engines.lmdeploy.fixes import cancellation, parallel, requests
from dlpatch.engines.lmdeploy.patches import (
    backend,
    device,
    disaggregation,
    models,
    proxy,
    ray,
    scheduling,
    startup,
)
