"""Whisper. A request's first pages hold what the encoder made, and the rest the decoder's tokens."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, Any, cast

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.whisper import WhisperAttention
from torch import Tensor

from dlpatch.engines.sglang.layers import known
from dlpatch.engines.sglang.layers.attention import KernelAttentionBackend
from dlpatch.engines.sglang.layers.caches import caches_of
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.engines.shared.layers.binder import Binding, Layer
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["CrossBackend", "bindings"]

# The key under which a `Batch.memo` has the batch that reads the encoder's keys.
_READS = "encoder_reads"


class CrossBackend(KernelAttentionBackend):
    """Divides each request's pages between the two kinds of attention."""

    def __init__(self, runner: ModelRunner, context: Context) -> None:
        super().__init__(runner, context)
        self._length: int = runner.model_config.hf_config.max_source_positions
        self._pages, rows = -(-self._length // self.page_size), context.limits.max_graph_batch
        # Graphs read these two. A row without sound reads one slot of the page for padding.
        self._static_table = torch.zeros(rows, self._pages, dtype=torch.int32, device=runner.device)
        self._static_lengths = torch.ones(rows, dtype=torch.int32, device=runner.device)
        for cache in caches_of(runner.model_config).paged:
            for tensor in cache.tensors:
                tensor[0].zero_()
        self._table, self._lengths = self._static_table, [1]

    def batch_of(self, forward_batch: ForwardBatch) -> Batch:
        batch = super().batch_of(forward_batch)
        heard = [bool(length) for length in forward_batch.encoder_lens_cpu or [0] * len(batch)]
        self._lengths = [self._length if has_sound else 1 for has_sound in heard]
        first, width = self._pages, batch.block_table.shape[1]
        slots = self.req_to_token_pool.req_to_token[:, : (first + width) * self.page_size : self.page_size]
        pages = (slots[forward_batch.req_pool_indices] // self.page_size).int()
        pages = torch.nn.functional.pad(pages, (0, first + width - pages.shape[1]))
        lengths = upload(self._lengths, pages.device, torch.int32)
        has_sound = (lengths > 1)[:, None]
        self._table = pages[:, :first] * has_sound
        if len(batch) <= len(self._static_table):
            self._static_table[: len(batch)], self._static_lengths[: len(batch)] = self._table, lengths
        return batch.replace(block_table=torch.where(has_sound, pages[:, first:], pages[:, :width]))

    def reads(self) -> Batch:
        """Returns the step's batch, with the encoder's pages and lengths."""
        decoder = self.batch
        if _READS not in decoder.memo:
            rows = len(decoder)
            if decoder.static:
                # On the host, a graph's lengths can only be a bound.
                own = [self._length] * rows, self._static_lengths[:rows], self._static_table[:rows]
            else:
                own = self._lengths, upload(self._lengths, self._table.device, torch.int32), self._table
            reads = decoder.memo[_READS] = copy(decoder)
            vars(reads).update(zip(("kv_lens", "device_kv_lens", "block_table"), own, strict=True), memo={})
        return cast(Batch, decoder.memo[_READS])

    def writes(self, forward_batch: ForwardBatch) -> Batch:
        """Returns the batch that writes what the encoder has made in this step."""
        slots = forward_batch.encoder_out_cache_loc.int().view(-1, self._pages * self.page_size)
        lengths, table = [self._length] * len(slots), slots[:, :: self.page_size] // self.page_size
        return Batch(lengths, lengths, table, slots[:, : self._length].flatten())


def bindings(config: ModelConfig) -> list[Binding]:
    def bind_cross_attention(layer: Layer) -> None:
        module: RadixAttention = layer.module
        known.check_attention(module, layer.name)
        heads, size = module.tp_q_head_num, module.qk_head_dim
        shape: dict[str, Any] = {"dtype": layer.dtype, "kv_heads": heads, "head_dim": size}
        write = layer.context.build(contracts.CacheWrite, contracts.CacheSpec(**shape))
        spec = contracts.AttentionSpec(heads=heads, scale=module.scaling, **shape)
        attend = layer.context.build(contracts.CrossAttention, spec)
        cache = caches_of(config).new_cache((CacheRow(heads, size, layer.dtype),) * 2)

        def forward(q: Tensor, k: Tensor | None, v: Tensor | None, forward_batch: ForwardBatch) -> Tensor:
            step, (keys, values) = cast(CrossBackend, get_attn_backend()), cache.tensors
            # Keys come only in a request's first step.
            if k is not None and v is not None:
                key, value = (x.view(-1, heads, size) for x in (k, v))
                write(key, value, keys, values, step.writes(forward_batch))
            return attend(q.view(-1, heads, size), keys, values, step.reads()).flatten(1)

        vars(module)["forward"], vars(module)["dlpatch_has_own_op"] = forward, True

    return [
        Binding(lambda it: isinstance(it, WhisperAttention) and it.is_encoder, _bind_encoder_attention),
        Binding(
            lambda it: isinstance(it, RadixAttention) and it.is_cross_attention,
            bind_cross_attention,
            constructors=[known.ATTENTION],
        ),
    ]


def _bind_encoder_attention(layer: Layer) -> None:
    """SGLang gives this layer a `RadixAttention`, and then calls torch's attention instead."""
    module: WhisperAttention = layer.module
    heads, size = module.attn.tp_q_head_num, module.attn.head_dim
    spec = contracts.VisionAttentionSpec(dtype=layer.dtype, heads=heads, head_dim=size, scale=module.scaling)
    attend = layer.context.build(contracts.VisionAttention, spec)

    def forward(hidden_states: Tensor, forward_batch: ForwardBatch) -> Tensor:
        sounds, length, _ = hidden_states.shape
        query, key, value = module.qkv_proj(hidden_states)[0].view(-1, 3, heads, size).unbind(1)
        attended = attend(query, key, value, [length] * sounds).reshape(sounds, length, -1)
        return cast(Tensor, module.out_proj(attended)[0])

    vars(module)["forward"], vars(module.attn)["dlpatch_has_own_op"] = forward, True
