"""SGLang's attention backend over the kernels. It views the engine's pools as paged caches."""

from __future__ import annotations

import inspect
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from dlpatch.engines.sglang import compat
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.batch import Batch


class _Paged:
    """One layer's ordinary attention."""

    def __init__(self, layer: Any, runner: Any, window: int | None) -> None:
        if layer.qk_head_dim != layer.v_head_dim:
            SUPPORT.refuse_op("attention with keys and values of different head sizes")
        kv_heads, head_dim = layer.tp_k_head_num, layer.qk_head_dim
        self.query_shape = (layer.tp_q_head_num, head_dim)
        pools = runner.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        self.keys, self.values = (pool.view(-1, runner.page_size, kv_heads, head_dim) for pool in pools)
        self.write = active.context().build(
            ops.CacheWrite, ops.CacheSpec(dtype=runner.dtype, kv_heads=kv_heads, head_dim=head_dim)
        )
        spec = ops.AttentionSpec(
            dtype=runner.dtype,
            heads=layer.tp_q_head_num,
            scale=layer.scaling,
            kv_heads=kv_heads,
            head_dim=head_dim,
            sliding_window=window,
            soft_cap=layer.logit_cap or None,
        )
        self.attend = active.context().build(ops.PagedAttention, spec)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        self.write(key, value, self.keys, self.values, batch)
        query = query.reshape(-1, *self.query_shape)
        return self.attend(query, key, value, self.keys, self.values, batch).flatten(1)


class _Latent:
    """One layer's MLA, with the up-projections absorbed in prefill too."""

    def __init__(self, layer: Any, runner: Any) -> None:
        latent_dim, rope_dim = self.sizes = layer.v_head_dim, layer.qk_head_dim - layer.v_head_dim
        # The engine never looks inside the pool, so its memory can hold the two parts one after the other.
        pool = runner.token_to_kv_pool.get_key_buffer(layer.layer_id)
        parts = pool.view(-1).split([len(pool) * size for size in self.sizes])
        self.latents, self.ropes = (
            part.view(-1, runner.page_size, 1, size) for part, size in zip(parts, self.sizes, strict=True)
        )
        self.write = active.context().build(
            ops.LatentCacheWrite,
            ops.LatentCacheSpec(dtype=runner.dtype, latent_dim=latent_dim, rope_dim=rope_dim),
        )
        spec = ops.LatentAttentionSpec(
            dtype=runner.dtype,
            heads=layer.tp_q_head_num,
            scale=layer.scaling,
            latent_dim=latent_dim,
            rope_dim=rope_dim,
        )
        self.attend = active.context().build(ops.LatentAttention, spec)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        latent, rope = key[:, 0].split_with_sizes(self.sizes, -1)
        self.write(latent, rope, self.latents, self.ropes, batch)
        query_latent, query_rope = query.split_with_sizes(self.sizes, -1)
        return self.attend(query_latent, query_rope, self.latents, self.ropes, batch).flatten(1)


def _configured_window(config: Any, layer_id: int) -> int | None:
    """The sliding window that transformers gives a layer."""
    # Some checkpoints carry the key for an architecture that has no window.
    if "sliding_window" not in inspect.signature(type(config)).parameters:
        return None
    kinds = getattr(config, "layer_types", None)
    slides = kinds[layer_id] == "sliding_attention" if kinds else getattr(config, "use_sliding_window", True)
    return getattr(config, "sliding_window", None) if slides else None


def _paged_layers(runner: Any) -> dict[Any, _Paged]:
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    # SGLang's Mistral, Mixtral and Qwen classes drop the window, which changes the tokens of long prompts.
    model_states_windows = any(layer.sliding_window_size > 0 for layer in layers)

    def window(layer: Any) -> int | None:
        if not model_states_windows:
            return _configured_window(runner.model_config.hf_text_config, layer.layer_id)
        return layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None

    if not layers:
        SUPPORT.refuse_op("attention outside SGLang's RadixAttention layer")
    for layer in layers:
        if layer.is_cross_attention or layer.attn_type.name != "DECODER":
            SUPPORT.refuse_op("attention that is not causal")
    return {layer: _Paged(layer, runner, window(layer)) for layer in layers}


def _latent_layers(runner: Any) -> dict[Any, _Latent]:
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
    from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod

    AttentionBackendRegistry.register(runner.prefill_attention_backend_str, lambda *_: AttnForwardMethod.MLA)
    layers = [module.attn_mqa for module in runner.model.modules() if hasattr(module, "attn_mqa")]
    if not layers:
        SUPPORT.refuse_op("latent attention outside SGLang's DeepSeek attention layer")
    return {layer: _Latent(layer, runner) for layer in layers}


class KernelAttentionBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = compat.runner_ids(runner)
        self.page_size: int = runner.page_size
        self._layers = _latent_layers(runner) if runner.use_mla_backend else _paged_layers(runner)
        self.batch: Batch

    def describe(self, forward_batch: Any) -> Batch:
        kv_lens = forward_batch.seq_lens_cpu.tolist()
        decoding = forward_batch.forward_mode.is_decode()
        query_lens = [1] * len(kv_lens) if decoding else forward_batch.extend_seq_lens_cpu
        first_slots = self.req_to_token_pool.req_to_token[:, : max(kv_lens) : self.page_size]
        block_table = first_slots[forward_batch.req_pool_indices] // self.page_size
        return Batch(query_lens, kv_lens, block_table.int(), forward_batch.out_cache_loc.int())

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.batch = self.describe(forward_batch)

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
        if kwargs or not save_kv_cache:
            wanted = [name for name, value in kwargs.items() if value is not None]
            if wanted or not save_kv_cache:
                SUPPORT.refuse_op(f"attention with {', '.join(wanted) or 'a shared cache'}")
        return self._layers[layer](q, k, v, self.batch)
