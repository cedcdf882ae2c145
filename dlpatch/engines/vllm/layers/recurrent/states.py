"""What all of vLLM's recurrent layers have in common."""

from __future__ import annotations

from functools import cache

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase

from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.vllm.runner.step import longest_chain
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import logger

__all__ = ["chain", "has_float32_state", "require_silu"]


def chain() -> int:
    """Returns `RecurrentSpec.chain` for the model that is being loaded."""
    return longest_chain(get_current_vllm_config())


def has_float32_state(layer: Layer) -> bool:
    """Tells whether the state that follows a layer's convolution is wider than the model's dtype.

    The convolution's own state holds inputs, which lose nothing in the model's dtype.
    """
    module: MambaBase = layer.module
    wanted = module.get_state_dtype()[1]
    if wanted.itemsize == 1:
        SUPPORT.refuse_op("a recurrent state of 8 bits, as `mamba_ssm_cache_dtype` asks", layer.name)
    if wanted not in (layer.dtype, torch.float32):
        _report_wider_state(wanted, layer.dtype)
    return bool(wanted != layer.dtype or wanted == torch.float32)


@cache
def _report_wider_state(wanted: torch.dtype, dtype: torch.dtype) -> None:
    logger.warning(
        "The recurrent state is kept in float32. No op keeps it in %s for a %s model.", wanted, dtype
    )


def require_silu(layer: Layer, activation: str) -> None:
    if activation not in ("silu", "swish"):
        SUPPORT.refuse_op(f"a short convolution with the activation {activation}", layer.name)
