"""The attention of SGLang's towers, on the `vision_attention` op.

Every tower ends in one of the classes of `QKV_BACKEND_IMPL`. The adapter's defaults choose the one in plain
torch, and each instance of it is bound here.
"""

from __future__ import annotations

from functools import cache, lru_cache
from itertools import groupby, pairwise
from typing import Any

import torch
from sglang.srt.layers.attention.vision import (
    SingletonCache,
    VisionAttention,
    VisionAttentionMetadata,
    VisionSdpaAttention,
)
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer, exactly, instance_of
from dlpatch.kernels import contracts, fallbacks

__all__ = ["TOWER_BINDINGS", "runs_of_mask"]

_BACKEND = Constructor(
    VisionSdpaAttention,
    "head_dim num_heads num_kv_heads flatten_batch softmax_scale "
    # There is no dropout in inference, the op's softmax is in float32, and the rest serves other backends.
    "dropout softmax_in_single_precision use_data_parallel workspace_buffer",
)
#: They repeat what the call or the constructor says, or belong to layers that `_check_layer` refuses.
_REPEATED = ("seq_len", "max_seqlen", "sequence_lengths", "softmax_scale", "window_size")
_NO_WINDOW = (-1, -1)


def _check_layer(layer: Layer) -> None:
    module: VisionAttention = layer.module
    if module.sinks is not None or tuple(module.window_size) != _NO_WINDOW:
        SUPPORT.refuse_op("vision or audio attention with sinks or a sliding window", layer.name)
    if type(module.qkv_backend) is not VisionSdpaAttention:
        SUPPORT.refuse_op(f"the vision attention of {type(module.qkv_backend).__name__}", layer.name)


# All layers of a tower get the same one or two tensors, so the device is read once for each.
@lru_cache(maxsize=2)
def _on_host(offsets: Tensor) -> list[int]:
    return offsets.tolist()


def _runs(offsets: Tensor | None, rows: int, width: int) -> list[int]:
    """Returns the lengths of the runs in a batch of `rows` times `width` tokens. Padding is a run too."""
    if offsets is None:
        return [width] * rows
    lengths = [stop - start for start, stop in pairwise(_on_host(offsets))]
    if len(lengths) == rows:
        lengths = [part for length in lengths for part in (length, width - length)]
    return [length for length in (*lengths, rows * width - sum(lengths)) if length]


def runs_of_mask(mask: Tensor, rows: int, width: int) -> list[int] | None:
    """Returns the runs within which a mask lets tokens see each other, or None if it says something else.

    Tokens that see nothing are padding, and form runs too.
    """
    if mask.dtype != torch.bool or mask.shape != (rows, 1, width, width):
        return None
    mask = mask[:, 0]
    is_real = mask.diagonal(dim1=1, dim2=2)
    # A run is known by its first token.
    firsts = torch.where(is_real, mask.int().argmax(-1), -1)
    if not torch.equal(mask, (firsts[:, :, None] == firsts[:, None]) & is_real[:, None]):
        return None
    lengths = []
    for row in firsts.tolist():
        runs = [(first, len(list(tokens))) for first, tokens in groupby(row)]
        real = [first for first, _ in runs if first >= 0]
        if len(set(real)) < len(real):
            return None
        lengths += [length for _, length in runs]
    return lengths


def _bind_backend(layer: Layer) -> None:
    module: VisionSdpaAttention = layer.module
    engine_forward, repeats = module.forward, module.num_heads // module.num_kv_heads

    # A tower may have another dtype than its decoder.
    @cache
    def kernel(dtype: torch.dtype) -> contracts.VisionAttention:
        spec = contracts.VisionAttentionSpec(
            dtype=dtype, heads=module.num_heads, scale=module.scale, head_dim=module.head_size
        )
        return layer.context.build(contracts.VisionAttention, spec)

    kernel(layer.dtype)

    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bsz: int,
        cu_seqlens: Tensor | SingletonCache | None = None,
        attention_mask: Tensor | None = None,
        forward_metadata: VisionAttentionMetadata | None = None,
        **others: Any,
    ) -> Any:
        refuse_unknown(layer.name, others, _REPEATED)
        lengths: list[int] | None
        if attention_mask is None:
            offsets = forward_metadata.cu_seqlens if forward_metadata else cu_seqlens
            # SGLang fills such a cache with the offsets of equal rows.
            lengths = _runs(None if isinstance(offsets, SingletonCache) else offsets, bsz, len(q) // bsz)
        elif (lengths := runs_of_mask(attention_mask, bsz, len(q) // bsz)) is None:
            fallbacks.record_engine_code(contracts.VisionAttention.name, "a tower has a mask of its own")
            return engine_forward(q, k, v, bsz, attention_mask=attention_mask)
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        return kernel(q.dtype)(q, k, v, lengths)

    layer.module.forward = forward


TOWER_BINDINGS = (
    Binding(instance_of(VisionAttention), _check_layer),
    Binding(exactly(VisionSdpaAttention), _bind_backend, constructors=[_BACKEND]),
)
