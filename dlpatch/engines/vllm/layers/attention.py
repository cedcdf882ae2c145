"""Attention layers on the kernels, and the attention backends that vLLM asks the platform for."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention.encoder_only_attention import EncoderOnlyAttention
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.attention import (
    AlibiAttention,
    CachedAttention,
    PrefixAttention,
    SinkAttention,
)
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.int8_cache import paged_attention_for, scales_of
from dlpatch.engines.shared.models import configured_window
from dlpatch.engines.shared.weights.names import decoder_layer
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.multimodal.images import within_images
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import (
    AttentionSpec,
    ChunkedAttentionSpec,
    VisionAttention,
    VisionAttentionSpec,
)

__all__ = [
    "CONSTRUCTORS",
    "Backend",
    "Impl",
    "LatentBackend",
    "NoPrefillBackend",
    "bind_attention",
    "bind_encoder_attention",
    "is_encoder_attention",
    "is_paged_attention",
    "own_impl",
]

# It is matched by name, because only newer releases have it.
_PREFIX_ATTENTION = "PrefillPrefixLMAttention"

_SHARED = (
    "num_heads head_size scale num_kv_heads alibi_slopes cache_config quant_config prefix "
    "kv_sharing_target_layer_name"
)
CONSTRUCTORS = (
    # The last two matter only with bidirectional images, which are refused.
    Constructor(
        Attention,
        f"{_SHARED} logits_soft_cap per_layer_sliding_window attn_type attn_backend head_size_v "
        "sinks use_alibi_sqrt use_mm_prefix mm_prefix_clamp_sliding_window",
    ),
    Constructor(ChunkedLocalAttention, f"{_SHARED} attention_chunk_size"),
)


class Impl:
    """Keeps what vLLM tells an attention implementation, for `bind_attention`."""

    supports_quant_query_input = False
    supports_dense_mha_prefill = True
    # `context_parallel` joins the shards, so vLLM's layers must not set up their own means for it.
    dcp_world_size = 1
    need_to_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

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
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **checked_by_the_binder: Any,
    ) -> None:
        if use_alibi_sqrt:
            SUPPORT.refuse_op("attention with ALiBi by the square root of the distance")
        features = {
            "ALiBi": alibi_slopes,
            "another layer's cache": kv_sharing_target_layer_name,
            "sinks": sinks,
        }
        for feature, value in features.items():
            if value is not None and (attn_type != "decoder" or not compat.has_cache_groups()):
                SUPPORT.refuse_op(f"{attn_type} attention with {feature} in this release of vLLM")
        self.is_sparse = "topk_indices_buffer" in checked_by_the_binder
        self.slopes, self.sinks, self.reads_cache_of = alibi_slopes, sinks, kv_sharing_target_layer_name
        # vLLM's `CrossAttention` derives a class from this one.
        is_cross = attn_type == "encoder_decoder" and type(self) is not Impl
        if attn_type not in ("decoder", "encoder_only") and not is_cross:
            SUPPORT.refuse_op(f"{attn_type} attention")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.soft_cap = scale, sliding_window, logits_soft_cap or None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Does nothing, because the implementation has no weights."""

    def record_logical_topk_ready(self) -> None:
        """Does nothing, because an indexer and its attention run on one stream."""


class Builder(AttentionMetadataBuilder):
    """Passes vLLM's description of a step on as it is. The runner makes one `Batch` of it for all layers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class Backend(AttentionBackend):
    """A backend without a cache shape, because the runner makes the caches."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> Any:
        return Builder

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        """Lets the setting reach `Impl`, which refuses it by name."""
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True


class LatentBackend(Backend):
    @classmethod
    def is_mla(cls) -> bool:
        return True


class NoPrefillBackend:
    """An empty prefill backend. vLLM builds one for each MLA layer, but the kernels serve prefill too."""

    def __init__(self, **shapes: Any) -> None:
        pass


def is_paged_attention(module: Any) -> bool:
    return type(module) in (Attention, ChunkedLocalAttention) or type(module).__name__ == _PREFIX_ATTENTION


def is_encoder_attention(module: Any) -> bool:
    return type(module) in (Attention, EncoderOnlyAttention) and module.attn_type == "encoder_only"


def own_impl(layer: Layer) -> Impl:
    """Returns the layer's `Impl`. Refuses a layer that brought a backend, and so has passed no checks."""
    impl = layer.module.impl
    if not isinstance(impl, Impl):
        SUPPORT.refuse_op(f"attention by {type(impl).__name__}", layer.name)
    return impl


def bind_attention(layer: Layer) -> None:
    module: Attention = layer.module
    impl = own_impl(layer)
    heads, kv_heads, key_size, value_size = (
        impl.num_heads,
        impl.num_kv_heads,
        impl.head_size,
        module.head_size_v,
    )
    # The op has one size for keys and values. Zeros fill the smaller, and add nothing to a score or a sum.
    size = module.head_size = module.head_size_v = max(key_size, value_size)
    spec = _spec(layer, size)
    module.dlpatch_window = spec.sliding_window if isinstance(spec, AttentionSpec) else None
    if not compat.has_cache_groups():
        _keep_one_kind_of_cache(module)
    kind, by_head = _variant(layer, spec)
    layers = get_current_vllm_config().compilation_config.static_forward_context
    owner = layers[impl.reads_cache_of] if impl.reads_cache_of else module
    see_images = within_images(layer, spec, is_plain=kind is CachedAttention and not scales_of(owner))

    # Before 0.30, the Transformers backend sets the scale in each call.
    @cache
    def attention(scale: float) -> CachedAttention:
        scaled, sizes = replace(spec, scale=scale), (key_size, value_size)
        return paged_attention_for(layer.context, scaled, scales_of(owner), kind, sizes, by_head)

    def heads_of(x: Tensor, count: int, width: int) -> Tensor:
        x = x.view(-1, count, width)
        return functional.pad(x, (0, size - width)) if width < size else x

    def forward(query: Tensor, key: Tensor, value: Tensor, output_shape: Any = None, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        query, (key_cache, value_cache), batch = (
            heads_of(query, heads, key_size),
            owner.kv_cache,
            batch_of(owner),
        )
        if owner is module:
            key, value = heads_of(key, kv_heads, key_size), heads_of(value, kv_heads, value_size)
            output = attention(impl.scale)(query, key, value, key_cache, value_cache, batch)
        else:
            output = attention(impl.scale).shared(query, key_cache, value_cache, batch)
        if see_images:
            output = see_images(output, query, key_cache, value_cache, batch)
        output = output[..., :value_size] if value_size < size else output
        return output.reshape(-1, output_shape[-1]) if output_shape else output.flatten(1)

    module.forward, module.dlpatch_write = forward, attention(impl.scale).write
    if owner is module:
        module.dlpatch_cache_rows = attention(impl.scale).rows
    # A backend that vLLM derives for chunks or for a prefix would rewrite the step. The ops do that.
    module.attn_backend = Backend


def bind_encoder_attention(layer: Layer) -> None:
    """Binds attention that has no cache, and in which each token sees its whole sequence."""
    module, impl = layer.module, own_impl(layer)
    if impl.sliding_window or impl.soft_cap:
        SUPPORT.refuse_op("an encoder's attention with a sliding window or a soft cap", layer.name)
    heads, size = impl.num_heads, impl.head_size

    @cache
    def attention(scale: float) -> VisionAttention:
        spec = VisionAttentionSpec(dtype=layer.dtype, heads=heads, head_dim=size, scale=scale)
        return layer.context.build(VisionAttention, spec)

    def forward(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        query, key, value = (x.view(len(x), -1, size) for x in (query, key, value))
        if impl.num_kv_heads < heads:
            key, value = (x.repeat_interleave(heads // impl.num_kv_heads, 1) for x in (key, value))
        lengths = list(get_forward_context().attn_metadata.query_lens)
        return attention(impl.scale)(query, key, value, lengths).flatten(1)

    attention(impl.scale)
    module.forward = forward


def _spec(layer: Layer, head_dim: int) -> AttentionSpec | ChunkedAttentionSpec:
    module, impl = layer.module, own_impl(layer)
    chunk_size = module.attention_chunk_size if isinstance(module, ChunkedLocalAttention) else None
    shape: dict[str, Any] = {"heads": impl.num_heads, "kv_heads": impl.num_kv_heads, "head_dim": head_dim}
    shape |= {"dtype": layer.dtype, "scale": impl.scale}
    if not chunk_size:
        config = get_current_vllm_config().model_config.hf_text_config
        # Cohere's models add a token to the window, which transformers does not.
        window = impl.sliding_window and configured_window(
            config, decoder_layer(layer.name), impl.sliding_window
        )
        return AttentionSpec(sliding_window=window, soft_cap=impl.soft_cap, **shape)
    if impl.sliding_window or impl.soft_cap:
        SUPPORT.refuse_op("chunked attention with a sliding window or a soft cap", layer.name)
    return ChunkedAttentionSpec(chunk_size=chunk_size, **shape)


def _variant(layer: Layer, spec: object) -> tuple[type[CachedAttention], Tensor | None]:
    """Returns the layer's kind of attention, and its sinks or slopes."""
    impl, is_prefix = own_impl(layer), type(layer.module).__name__ == _PREFIX_ATTENTION
    has_sinks, has_slopes = impl.sinks is not None, impl.slopes is not None
    features = {
        "sinks": has_sinks,
        "ALiBi": has_slopes,
        "chunks": isinstance(spec, ChunkedAttentionSpec) and (has_sinks or has_slopes),
        "a prefix that sees itself": is_prefix,
    }
    if len(present := [name for name, is_present in features.items() if is_present]) > 1:
        SUPPORT.refuse_op(f"attention with {' and '.join(present)}", layer.name)
    if impl.sinks is not None:
        return SinkAttention, impl.sinks
    if impl.slopes is not None:
        device = layer.context.device.torch_device
        return AlibiAttention, torch.tensor(impl.slopes, dtype=torch.float32, device=device)
    if is_prefix and impl.reads_cache_of:
        SUPPORT.refuse_op("attention with a prefix that sees itself in another layer's cache", layer.name)
    return PrefixAttention if is_prefix else CachedAttention, None


def _keep_one_kind_of_cache(module: Attention) -> None:
    """Makes the layer ask for a cache of all tokens if the model's windows differ. The op keeps its window.

    Before 0.35, all layers share one block table. vLLM arranges that only if one layer has no window.
    """
    layers = get_current_vllm_config().compilation_config.static_forward_context.values()
    impls = [other.impl for other in layers if isinstance(other, Attention)]
    if len({impl.sliding_window for impl in impls if isinstance(impl, Impl)}) > 1:
        module.sliding_window = None
