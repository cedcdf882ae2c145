"""SGLang's attention backend on the kernels. It views the engine's pools as paged caches."""

from __future__ import annotations

import inspect
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from dlpatch.engines.sglang import compat
from dlpatch.engines.sglang.runner.batch import build_batch
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CachedAttention, CachedLatentAttention
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

__all__ = ["KernelAttentionBackend", "is_latent_attention"]


class _Paged:
    """The ordinary attention of one layer, with its part of the cache."""

    def __init__(self, layer: Any, runner: Any, context: Context, window: int | None) -> None:
        if layer.qk_head_dim != layer.v_head_dim:
            SUPPORT.refuse_op("attention with keys and values of different head sizes")
        kv_heads, head_dim = layer.tp_k_head_num, layer.qk_head_dim
        self._query_shape = (-1, layer.tp_q_head_num, head_dim)
        pools = runner.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        self._keys, self._values = (pool.view(-1, runner.page_size, kv_heads, head_dim) for pool in pools)
        spec = contracts.AttentionSpec(
            dtype=runner.dtype,
            heads=layer.tp_q_head_num,
            scale=layer.scaling,
            kv_heads=kv_heads,
            head_dim=head_dim,
            sliding_window=window,
            soft_cap=layer.logit_cap or None,
        )
        self._attention = CachedAttention(context, spec)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        query = query.reshape(self._query_shape)
        return self._attention(query, key, value, self._keys, self._values, batch).flatten(1)


class _Latent:
    """The MLA of one layer, with its part of the cache. The up-projections are absorbed in prefill too."""

    def __init__(self, layer: Any, runner: Any, context: Context) -> None:
        spec = contracts.LatentAttentionSpec(
            dtype=runner.dtype,
            heads=layer.tp_q_head_num,
            scale=layer.scaling,
            latent_dim=layer.v_head_dim,
            rope_dim=layer.qk_head_dim - layer.v_head_dim,
        )
        self._attention = CachedLatentAttention(context, spec)
        # SGLang never reads the pool itself, so the kernels may lay it out in their own way.
        pool = runner.token_to_kv_pool.get_key_buffer(layer.layer_id)
        self._caches = self._attention.split_cache(pool, runner.page_size)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        return self._attention.joined(query, key, self._caches, batch).flatten(1)


def _configured_window(config: Any, layer_id: int) -> int | None:
    """Returns the sliding window that transformers gives a layer."""
    # Some checkpoints carry the key for an architecture that has no window.
    if "sliding_window" not in inspect.signature(type(config)).parameters:
        return None
    kinds = getattr(config, "layer_types", None)
    slides = kinds[layer_id] == "sliding_attention" if kinds else getattr(config, "use_sliding_window", True)
    return getattr(config, "sliding_window", None) if slides else None


def _paged_layers(runner: Any, context: Context) -> dict[Any, _Paged]:
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    # SGLang's Mistral, Mixtral and Qwen classes drop the window, which changes the tokens of long prompts.
    model_sets_windows = any(layer.sliding_window_size > 0 for layer in layers)

    def window(layer: Any) -> int | None:
        if not model_sets_windows:
            return _configured_window(runner.model_config.hf_text_config, layer.layer_id)
        return layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None

    if not layers:
        SUPPORT.refuse_op("attention other than SGLang's RadixAttention")
    for layer in layers:
        if layer.is_cross_attention or layer.attn_type.name != "DECODER":
            SUPPORT.refuse_op("paged attention that is not causal")
    return {layer: _Paged(layer, runner, context, window(layer)) for layer in layers}


def is_latent_attention(module: Any) -> bool:
    """Returns whether the module is an MLA layer. Several models define one, and they share no base class."""
    return hasattr(module, "attn_mqa")


def _latent_layers(runner: Any, context: Context) -> dict[Any, _Latent]:
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
    from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod

    AttentionBackendRegistry.register(runner.prefill_attention_backend_str, lambda *_: AttnForwardMethod.MLA)
    layers = [module.attn_mqa for module in runner.model.modules() if is_latent_attention(module)]
    if not layers:
        SUPPORT.refuse_op("latent attention other than SGLang's DeepSeek layer")
    return {layer: _Latent(layer, runner, context) for layer in layers}


class KernelAttentionBackend(AttentionBackend):
    """Runs every attention layer of a model runner, and holds the batch of the current step."""

    def __init__(self, runner: Any, context: Context) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = compat.runner_ids(runner)
        self.page_size: int = runner.page_size
        self._layers = (_latent_layers if runner.use_mla_backend else _paged_layers)(runner, context)
        self.batch: Batch

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.batch = build_batch(forward_batch, self.req_to_token_pool.req_to_token, self.page_size)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **kwargs: Any,
    ) -> Tensor:
        if not save_kv_cache:
            SUPPORT.refuse_op("attention over the cache of another layer")
        if kwargs and (given := [name for name, value in kwargs.items() if value is not None]):
            SUPPORT.refuse_op(f"attention with {', '.join(given)}")
        return self._layers[layer](q, k, v, self.batch)
