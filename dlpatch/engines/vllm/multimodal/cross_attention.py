"""Encoder-decoder models, such as Whisper. The encoder's keys and values have cache groups of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.vllm.layers.attention import Backend, own_impl
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheGroup

__all__ = ["EncoderTables", "bind_cross_attention", "is_cross_attention"]

# The names of a step's further inputs, and the keys of its memo.
_TABLE, _LENGTHS = "encoder_table_{}", "encoder_lengths"
_READS, _WRITES = "encoder_reads", "encoder_writes"


def is_cross_attention(module: Any) -> bool:
    # It is matched by name, because only a few models import it.
    return type(module).__name__ == "CrossAttention"


def bind_cross_attention(layer: Layer) -> None:
    module, impl = layer.module, own_impl(layer)
    if impl.sliding_window:
        SUPPORT.refuse_op("cross-attention with a sliding window", layer.name)
    shape: dict[str, Any] = {"dtype": layer.dtype, "kv_heads": impl.num_kv_heads, "head_dim": impl.head_size}
    spec = contracts.AttentionSpec(heads=impl.num_heads, scale=impl.scale, soft_cap=impl.soft_cap, **shape)
    write = layer.context.build(contracts.CacheWrite, contracts.CacheSpec(**shape))
    attend = layer.context.build(contracts.CrossAttention, spec)

    def forward(query: Tensor, key: Tensor | None, value: Tensor | None, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        memo, (key_cache, value_cache) = get_forward_context().attn_metadata.memo, module.kv_cache
        # Keys come only in a request's first step.
        if key is not None and value is not None:
            key, value = (x.reshape(-1, spec.kv_heads, spec.head_dim) for x in (key, value))
            write(key, value, key_cache, value_cache, memo[_WRITES, module.dlpatch_group])
        queries = query.view(-1, spec.heads, spec.head_dim)
        return attend(queries, key_cache, value_cache, memo[_READS, module.dlpatch_group]).view(query.shape)

    module.forward, module.attn_backend = forward, Backend
    module.dlpatch_cache_rows = (CacheRow(spec.kv_heads, spec.head_dim, layer.dtype),) * 2


class EncoderTables:
    """Takes the encoder's block tables and lengths to the layers, as inputs that graphs refill."""

    def __init__(self, groups: Iterable[KVCacheGroup], layers: Mapping[str, Any], kernel_block: int) -> None:
        self._block = kernel_block
        self._groups = {
            number: (group.layer_names[0], group.block_size // kernel_block)
            for number, group in enumerate(groups)
            if is_cross_attention(layers[group.layer_names[0]])
        }
        self._lengths: list[int] = []

    def around(self, drive: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
        """Returns what `drive(forward)` does, with the tables passed through it."""
        return partial(self._add_inputs, drive(partial(self._take_inputs, forward)))

    def _add_inputs(self, driven: Callable[..., Any], **inputs: Any) -> Any:
        metadata: Mapping[str, CommonAttentionMetadata] = get_forward_context().attn_metadata
        for number, (layer, parts) in self._groups.items():
            self._lengths = [max(1, length) for length in metadata[layer].encoder_seq_lens_cpu.tolist()]
            table = metadata[layer].block_table_tensor[: len(self._lengths)]
            inputs[_TABLE.format(number)] = _spread(table, parts)
        inputs[_LENGTHS] = upload(self._lengths, inputs["positions"].device, torch.int32)
        return driven(**inputs)

    def _take_inputs(self, forward: Callable[..., Any], **inputs: Any) -> Any:
        decoder: Batch = get_forward_context().attn_metadata
        # A graph's padding has no tokens, and reads one of the spare block.
        lengths = inputs.pop(_LENGTHS).clamp(min=1)
        for number in self._groups:
            table = inputs.pop(_TABLE.format(number))
            # On the host, a graph's lengths can only be a bound.
            kv_lens = [table.shape[1] * self._block] * len(decoder) if decoder.static else self._lengths
            reads = decoder.memo[_READS, number] = copy(decoder)
            vars(reads).update(kv_lens=kv_lens, device_kv_lens=lengths, block_table=table, memo={}, others=())
            if len(inputs["encoder_outputs"]):
                decoder.memo[_WRITES, number] = self._first_steps(decoder, reads)
        return forward(**inputs)

    def _first_steps(self, decoder: Batch, reads: Batch) -> Batch:
        """Returns the batch that writes what the encoder made for the requests that begin in this step."""
        rows = [row for row, new in enumerate(decoder.query_lens) if new == decoder.kv_lens[row]]
        lengths = [reads.kv_lens[row] for row in rows]
        table = torch.stack([reads.block_table[row] for row in rows])
        slots = [row[:length] for row, length in zip(_spread(table, self._block), lengths, strict=True)]
        return Batch(lengths, lengths, table, torch.cat(slots))


def _spread(blocks: Tensor, parts: int) -> Tensor:
    """Returns the ids of the parts of each block, [rows, blocks * parts]."""
    offsets = torch.arange(parts, dtype=blocks.dtype, device=blocks.device)
    return torch.add(offsets, blocks[..., None], alpha=parts).flatten(1)
