"""Attention layers on the kernels, and their caches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import AttentionSpec, CacheSpec, CacheWrite, PagedAttention

if TYPE_CHECKING:
    from vllm.config import VllmConfig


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
        needs = {"ALiBi": alibi_slopes, "sharing another layer's cache": kv_sharing_target_layer_name}
        # Latent attention passes its shapes as extras.
        for feature, value in (needs if "kv_lora_rank" in extras else needs | extras).items():
            if value is not None:
                SUPPORT.refuse_op(f"attention with {feature}")
        if attn_type != "decoder":
            SUPPORT.refuse_op(f"{attn_type} attention")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.soft_cap = scale, sliding_window, logits_soft_cap or None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """It has no weights."""


class Backend(AttentionBackend):
    """The runner makes each step's `Batch` and the caches itself, so vLLM needs no builder and no shape."""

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
    """vLLM builds one for each latent attention layer. The kernels serve prefill too."""

    def __init__(self, **shapes: Any) -> None:
        pass


def bind_attention(layer: Any, dtype: torch.dtype) -> None:
    impl = layer.impl
    heads, kv_heads, size = impl.num_heads, impl.num_kv_heads, impl.head_size
    if layer.head_size_v != size:
        SUPPORT.refuse_op("attention whose values and keys differ in size", layer.layer_name)
    write = active.context().build(CacheWrite, CacheSpec(dtype=dtype, kv_heads=kv_heads, head_dim=size))
    spec = AttentionSpec(
        dtype=dtype,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size,
        scale=impl.scale,
        sliding_window=impl.sliding_window,
        soft_cap=impl.soft_cap,
    )
    attend = active.context().build(PagedAttention, spec)

    def forward(query: Tensor, key: Tensor, value: Tensor, output_shape: Any = None) -> Tensor:
        batch = get_forward_context().attn_metadata
        key, value = key.view(-1, kv_heads, size), value.view(-1, kv_heads, size)
        keys, values = layer.kv_cache
        write(key, value, keys, values, batch)
        return attend(query.view(-1, heads, size), key, value, keys, values, batch).flatten(1)

    layer.forward = forward
    layer.cache_rows = ((kv_heads, size), (kv_heads, size))


def layers_with_cache(config: VllmConfig) -> dict[str, Any]:
    """By vLLM's name for them. Binding gives each `cache_rows`: one token's shape in each of its caches."""
    layers = config.compilation_config.static_forward_context.items()
    return {name: layer for name, layer in layers if hasattr(layer, "cache_rows")}


def allocate_caches(config: VllmConfig, blocks: int, device: torch.device) -> None:
    # Kernels read only slots that were written, and the host commits untouched memory to nobody.
    allocate = torch.empty if active.context().device.is_host else torch.zeros
    shape, dtype = (blocks, config.cache_config.block_size), config.model_config.dtype
    for layer in layers_with_cache(config).values():
        layer.kv_cache = tuple(allocate(*shape, *row, dtype=dtype, device=device) for row in layer.cache_rows)


def copy_block(layers: Iterable[Any], source: int, destination: int) -> None:
    for layer in layers:
        for cache in layer.kv_cache:
            cache[destination] = cache[source]
