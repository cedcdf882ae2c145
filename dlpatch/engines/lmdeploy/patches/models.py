"""Registers model overrides, and gives single model families what they need beyond the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.pack import models_of, pack
from dlpatch.engines.shared.models import undo_for


@pack.model_registry("lmdeploy.pytorch.models.module_map:CUSTOM_MODULE_MAP")
def register_model(registry: dict[str, str], architecture: str, implementation: str) -> Callable[[], None]:
    undo = undo_for(registry, architecture)
    registry[architecture] = implementation.replace(":", ".")
    return undo


@pack.replace(
    "lmdeploy.pytorch.configurations.utils:flash_mla_available",
    independent="It only probes the device.",
    reason="DeepSeek's config asks CUDA whether the GPU can run FlashMLA.",
    remove_when="lmdeploy asks only on CUDA.",
)
def no_flash_mla() -> bool:
    return False


@pack.wrap(
    "lmdeploy.vl.engine:_resolve_mm_feature_dtype",
    versions=">=0.14",
    reason="It looks the dtype of image features up in a table without float32.",
    remove_when="lmdeploy accepts dtype='float32'.",
)
def float32_images(original: Callable[[Any, Any], Any], hf_config: Any, backend_config: Any) -> Any:
    import torch

    is_float32 = getattr(backend_config, "dtype", None) == "float32"
    return torch.float32 if is_float32 else original(hf_config, backend_config)


# `layers/families/deepseek.py` stands in for this code, or takes it apart.
for _method in ("forward", "_qkv_proj", "_q_proj", "_kv_proj"):
    pack.watch(
        f"lmdeploy.pytorch.models.deepseek_v2:DeepseekV2Attention.{_method}",
        feature=models_of("deepseek_v2"),
        reason="The layer gets a forward that passes the latent and rope parts without joining them.",
    )
