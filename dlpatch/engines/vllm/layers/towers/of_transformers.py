"""Towers whose code is transformers': Gemma 4's, and all of the Transformers backend."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.vllm.layers.towers.attention import OncePerPass, TowerAttention
from dlpatch.engines.vllm.layers.transformers_backend import attention as backend_attention
from dlpatch.engines.vllm.layers.transformers_backend import rotary as backend_rotary
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import VisionAttention

__all__ = ["bind_attention", "computes_angles", "is_attention"]

_IMPLEMENTATION = "dlpatch_tower"
# These drop what their padding computes. In others it reaches real tokens, as when neighbours are merged.
_DROP_PADDING = ("gemma4_vision",)
# The first is zero outside training, and transformers' own function ignores the others too.
_HARMLESS = ("dropout", "position_ids", "return_dict", "output_hidden_states")


def is_attention(module: Any) -> bool:
    return _is_in_tower(module) and backend_attention.calls_attention(module)


def computes_angles(module: Any) -> bool:
    return _is_in_tower(module) and backend_rotary.computes_angles(module)


def bind_attention(layer: Layer) -> PlainTorch | None:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

    module, name = layer.module, type(layer.module).__name__
    if (implementation := module.config._attn_implementation) != "sdpa":
        return PlainTorch(VisionAttention.name, f"{name} asks for {implementation} attention")
    kernel, drops_padding = TowerAttention(layer), module.config.model_type in _DROP_PADDING

    def attend(
        query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> Any:
        batch, _, tokens, size = query.shape
        given = {option: x for option, x in options.items() if x is not None and option not in _HARMLESS}
        scale = given.pop("scaling", size**-0.5)
        is_causal = given.pop("is_causal", vars(module).get("is_causal", True))
        lengths: list[int] | None = [tokens] * batch
        if attention_mask is not None:
            lengths = _padded_lengths(attention_mask, module) if drops_padding else None
        if (
            lengths is None
            or is_causal
            or given
            or key.shape[2:] != query.shape[2:]
            or value.shape != key.shape
        ):
            fallbacks.record_engine_code(VisionAttention.name, f"{name} attends in a way that no op covers")
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return kernel(query, key, value, lengths, scale), None

    # The rest of the tower keeps its config, and so makes its masks as before.
    AttentionInterface.register(_IMPLEMENTATION, _attend_as_bound)
    module.config, module.dlpatch_attend = copy.copy(module.config), attend
    module.config._attn_implementation_internal = _IMPLEMENTATION
    return None


def _attend_as_bound(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.dlpatch_attend(*args, **kwargs)


def _is_in_tower(module: Any) -> bool:
    if (config := vars(module).get("config")) is None:
        return False
    model = get_current_vllm_config().model_config.hf_config
    parts = vars(vars(model).get("thinker_config") or model)
    return any(type(config) is type(parts.get(name)) for name in ("vision_config", "audio_config"))


def _read_padding(mask: Tensor) -> list[int] | None:
    """Returns the runs of real tokens and of padding, or None if the mask does more than hide a tail."""
    if mask.dtype != torch.bool:
        return None
    tokens, real = mask.shape[-1], mask[:, 0, 0].sum(-1)
    if not (mask == (torch.arange(tokens, device=mask.device) < real[:, None, None, None])).all():
        return None
    return [length for count in real.tolist() for length in (count, tokens - count)]


_padded_lengths = OncePerPass(_read_padding)
