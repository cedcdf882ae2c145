"""SGLang's attention backend on the kernels. It views the engine's pools as paged caches."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from torch.nn import functional

from dlpatch.engines.sglang import compat
from dlpatch.engines.sglang.layers.int8_cache import own_caches, plan_int8_cache
from dlpatch.engines.sglang.layers.rotary import length_scaling
from dlpatch.engines.sglang.layers.towers.images import ImageSpans
from dlpatch.engines.sglang.runner.batch import build_batch
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.attention import PROMPT_LENGTHS, CachedAttention, PrefixAttention
from dlpatch.engines.shared.layers.int8_cache import latent_attention_for, paged_attention_for, scales_of
from dlpatch.engines.shared.models import configured_window
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from sglang.srt.configs.bailing_hybrid import BailingHybridConfig
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["KernelAttentionBackend", "fit_cache_to_layers", "is_latent_attention"]


def _attention_layers(model: Any) -> list[RadixAttention]:
    return [module for module in model.modules() if isinstance(module, RadixAttention)]


def _head_size(layer: RadixAttention) -> int:
    """Returns the size to which a layer's heads are padded, because the op has one for keys and values."""
    return int(max(layer.qk_head_dim, layer.v_head_dim))


def fit_cache_to_layers(runner: ModelRunner) -> None:
    """Makes a token's place in the cache large enough for every layer. SGLang gives all layers the same."""
    if plan_int8_cache(runner, cached_layers(runner)) or runner.use_mla_backend:
        return
    config = runner.model_config
    widths = (layer.tp_k_head_num * _head_size(layer) for layer in _attention_layers(runner.model))
    heads = config.get_num_kv_heads(get_parallel().attn_tp_size)
    if widest := max(widths, default=0):
        config.head_dim = config.v_head_dim = -(-widest // heads)


class _Paged:
    """The ordinary attention of one layer, with its part of the cache."""

    def __init__(
        self,
        layer: RadixAttention,
        runner: ModelRunner,
        context: Context,
        kind: type[CachedAttention],
        images: ImageSpans,
    ) -> None:
        kv_heads, self._size = layer.tp_k_head_num, _head_size(layer)
        self._query_shape = (-1, layer.tp_q_head_num, layer.qk_head_dim)
        self._is_padded, self._value_size = layer.qk_head_dim != layer.v_head_dim, layer.v_head_dim
        sizes = layer.qk_head_dim, layer.v_head_dim
        self._attention = paged_attention_for(context, _spec(layer, runner), scales_of(layer), kind, sizes)
        self._overlay = images.overlay(_spec(layer, runner), has_int8_cache=scales_of(layer) is not None)
        # A layer that is narrower than the widest leaves the end of its pool unused.
        self._keys, self._values = own_caches(runner, self._attention.rows, context) or [
            pool.view(-1)[: len(pool) * kv_heads * self._size].view(
                -1, runner.page_size, kv_heads, self._size
            )
            for pool in runner.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, step: KernelAttentionBackend) -> Tensor:
        query = query.reshape(self._query_shape)
        if self._is_padded:
            query, key, value = (
                functional.pad(x, (0, self._size - x.shape[-1])) for x in (query, key, value)
            )
        output = self._attention(query, key, value, self._keys, self._values, step.batch)
        if self._overlay:
            output = self._overlay(output, query, self._keys, self._values, step.batch)
        return (output[..., : self._value_size] if self._is_padded else output).flatten(1)


class _Latent:
    """The MLA of one layer, with its part of the cache. The up-projections are absorbed in prefill too."""

    def __init__(self, layer: RadixAttention, runner: ModelRunner, context: Context) -> None:
        if layer.sliding_window_size > 0 or layer.logit_cap or layer.attn_type.name != "DECODER":
            SUPPORT.refuse_op("latent attention with a window or a soft cap, or that is not causal")
        spec = contracts.LatentAttentionSpec(
            dtype=runner.dtype,
            heads=layer.tp_q_head_num,
            scale=layer.scaling,
            latent_dim=layer.v_head_dim,
            rope_dim=layer.qk_head_dim - layer.v_head_dim,
        )
        self._attention = latent_attention_for(context, spec, scales_of(layer))
        # SGLang never reads the pool itself, so the kernels may lay it out in their own way.
        pool = runner.token_to_kv_pool.get_key_buffer(layer.layer_id)
        own = own_caches(runner, self._attention.rows, context)
        self._caches = own or self._attention.split_cache(pool, runner.page_size)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, step: KernelAttentionBackend) -> Tensor:
        return self._attention.joined(query, key, self._caches, step.batch).flatten(1)

    def attend_parts(
        self, query: Tensor, query_rope: Tensor, latent: Tensor, rope: Tensor, batch: Batch
    ) -> Tensor:
        # The query comes from a batched product, with its heads as the outermost axis in memory.
        parts = query.contiguous(), query_rope, latent[:, 0], rope[:, 0]
        return self._attention(*parts, self._caches[0], self._caches[1], batch).flatten(1)


def _spec(
    layer: RadixAttention, runner: ModelRunner
) -> contracts.AttentionSpec | contracts.ChunkedAttentionSpec:
    sizes: dict[str, Any] = {
        "dtype": runner.dtype,
        "heads": layer.tp_q_head_num,
        "scale": layer.scaling,
        "kv_heads": layer.tp_k_head_num,
        "head_dim": _head_size(layer),
    }
    window, cap = _window(layer, runner.model_config.hf_text_config), layer.logit_cap or None
    if not (chunk_size := layer.use_irope and runner.model_config.attention_chunk_size):
        return contracts.AttentionSpec(**sizes, sliding_window=window, soft_cap=cap)
    if window or cap:
        SUPPORT.refuse_op("chunked attention with a window or a soft cap")
    return contracts.ChunkedAttentionSpec(**sizes, chunk_size=chunk_size)


def _window(layer: RadixAttention, config: BailingHybridConfig) -> int | None:
    """Returns how many tokens a query sees, itself included. The config counts, as in transformers."""
    configured = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ()
    if (size := layer.sliding_window_size) > 0:
        # SGLang's size leaves the query out, but several of its models pass the config's on as it is.
        return configured_window(config, layer.layer_id, int(size if size == configured else size + 1))
    # Some checkpoints carry the key for an architecture that has no window.
    has_window = "sliding_window" in inspect.signature(type(config)).parameters
    # SGLang's Mistral, Mixtral and Qwen classes drop the window, which changes the tokens of long prompts.
    slides = has_window and not kinds and getattr(config, "use_sliding_window", True)
    return configured_window(config, layer.layer_id, configured if slides else None)


def _paged_layers(runner: ModelRunner, context: Context, images: ImageSpans) -> dict[Any, _Paged]:
    layers = _attention_layers(runner.model)
    if not layers:
        SUPPORT.refuse_op("attention other than SGLang's RadixAttention")
    if len({layer.layer_id for layer in layers}) < len(layers):
        SUPPORT.refuse_op("attention over the cache of another layer")
    # This field says whether the layers that SGLang marks as bidirectional are.
    is_prefix_model = getattr(runner.model_config.hf_text_config, "prefix_lm", None)
    kinds = ("DECODER",) if is_prefix_model is None else ("DECODER", "DECODER_BIDIRECTIONAL")
    for layer in layers:
        if layer.is_cross_attention or layer.attn_type.name not in kinds:
            SUPPORT.refuse_op("paged attention that is not causal")
    # SGLang switches chunks and the prefix cache off for such a model.
    kind = PrefixAttention if is_prefix_model else CachedAttention
    return {layer: _Paged(layer, runner, context, kind, images) for layer in layers}


def is_latent_attention(module: Any) -> bool:
    """Returns whether the module is an MLA layer. Several models define one, and they share no base class."""
    return hasattr(module, "w_kc") and hasattr(module, "w_vc")


def _ask_for_parts(runner: ModelRunner) -> None:
    """Makes DeepSeek's layers pass the latent and rope parts as they are, and not joined by a copy."""
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    # SGLang applies this scaling only to a joined query.
    if getattr(runner.model_config.hf_text_config, "llama_4_scaling", None) is None:
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(runner.prefill_attention_backend_str)


def cached_layers(runner: ModelRunner) -> list[RadixAttention]:
    """Returns the layers that get a cache. MLA's others serve a prefill that is not absorbed."""
    if not runner.use_mla_backend:
        return _attention_layers(runner.model)
    holders = filter(is_latent_attention, runner.model.modules())
    return [module.attn_mqa if hasattr(module, "attn_mqa") else module.attn for module in holders]


def _latent_layers(runner: ModelRunner, context: Context) -> dict[Any, _Latent]:
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
    from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod

    AttentionBackendRegistry.register(runner.prefill_attention_backend_str, lambda *_: AttnForwardMethod.MLA)
    _ask_for_parts(runner)
    if not (layers := cached_layers(runner)):
        SUPPORT.refuse_op("latent attention whose up-projections are not absorbed")
    return {layer: _Latent(layer, runner, context) for layer in layers}


class KernelAttentionBackend(AttentionBackend):
    """Runs every attention layer of a model runner, and holds the batch of the current step."""

    def __init__(self, runner: ModelRunner, context: Context) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = compat.RUNNER_IDS.read(runner)
        self.page_size: int = runner.page_size
        self.length_scaling = length_scaling(runner.model)
        self._images = ImageSpans(runner.model_config, context)
        self._layers = (
            _latent_layers(runner, context)
            if runner.use_mla_backend
            else _paged_layers(runner, context, self._images)
        )
        self.batch: Batch
        #: For each request of a prefill, the length of its prompt, and that with the answer so far.
        self.prompt_lens: Sequence[int] = ()
        self.total_lens: Sequence[int] = ()

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self.batch = build_batch(forward_batch, self.req_to_token_pool.req_to_token, self.page_size)
        self.batch.memo[PROMPT_LENGTHS] = self.prompt_lens
        self._images.begin_step(forward_batch, self.batch)
        # Text alone has the same position on every axis.
        if forward_batch.mrope_positions is None:
            forward_batch.mrope_positions = forward_batch.positions

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        **unknown: Any,
    ) -> Tensor:
        if not save_kv_cache:
            SUPPORT.refuse_op("attention over the cache of another layer")
        if unknown:
            refuse_unknown(f"{layer.layer_id} (RadixAttention)", unknown)
        attention = self._layers[layer]
        if q_rope is None and k_rope is None:
            return attention(q, k, v, self)
        if q_rope is None or k_rope is None or not isinstance(attention, _Latent):
            SUPPORT.refuse_op("a separate rope part, other than for both query and key of latent attention")
        return attention.attend_parts(q, q_rope, k, k_rope, self.batch)
