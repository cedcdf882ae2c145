"""Attention layers on the kernels, and the attention backends that vLLM asks the platform for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend

from dlpatch.engines.shared.layers.attention import CachedAttention
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import AttentionSpec

__all__ = ["Backend", "LatentBackend", "NoPrefillBackend", "bind_attention"]


class Impl:
    """Keeps what vLLM tells an attention implementation, for `bind_attention`."""

    supports_quant_query_input = is_sparse = False
    dcp_world_size = 1

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        features = {"ALiBi": alibi_slopes, "another layer's cache": kv_sharing_target_layer_name}
        # Latent attention passes its shapes as extras. Any other extra is a feature without an op.
        if "kv_lora_rank" not in extras:
            features |= extras
        for feature, value in features.items():
            if value is not None:
                SUPPORT.refuse_op(f"attention with {feature}")
        if attn_type != "decoder":
            SUPPORT.refuse_op(f"{attn_type} attention")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.soft_cap = scale, sliding_window, logits_soft_cap or None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Does nothing, because the implementation has no weights."""


class Backend(AttentionBackend):
    """A backend without a metadata builder or a cache shape. The runner makes each `Batch` and the caches."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl


class LatentBackend(Backend):
    @classmethod
    def is_mla(cls) -> bool:
        return True


class NoPrefillBackend:
    """An empty prefill backend. vLLM builds one for each MLA layer, but the kernels serve prefill too."""

    def __init__(self, **shapes: Any) -> None:
        pass


def bind_attention(layer: Layer) -> None:
    module, impl = layer.module, layer.module.impl
    heads, kv_heads, size = impl.num_heads, impl.num_kv_heads, impl.head_size
    if module.head_size_v != size:
        SUPPORT.refuse_op("attention whose values and keys differ in size", layer.name)
    spec = AttentionSpec(
        dtype=layer.dtype,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size,
        scale=impl.scale,
        sliding_window=impl.sliding_window,
        soft_cap=impl.soft_cap,
    )
    attend = CachedAttention(layer.context, spec)

    def forward(query: Tensor, key: Tensor, value: Tensor, output_shape: Any = None) -> Tensor:
        batch = get_forward_context().attn_metadata
        key, value = key.view(-1, kv_heads, size), value.view(-1, kv_heads, size)
        key_cache, value_cache = module.kv_cache
        return attend(query.view(-1, heads, size), key, value, key_cache, value_cache, batch).flatten(1)

    module.forward = forward
    module.token_cache_shapes = ((kv_heads, size), (kv_heads, size))
