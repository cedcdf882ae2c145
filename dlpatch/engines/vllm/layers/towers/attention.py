"""The attention of towers on the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import VisionAttention, VisionAttentionSpec

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

__all__ = ["OncePerPass", "TowerAttention", "bind_attention"]


class TowerAttention:
    """Attention within runs of tokens. Its inputs choose the kernel, as a tower may have its own dtype."""

    def __init__(self, layer: Layer) -> None:
        @cache
        def kernel(dtype: torch.dtype, heads: int, size: int, scale: float) -> VisionAttention:
            spec = VisionAttentionSpec(dtype=dtype, heads=heads, head_dim=size, scale=scale)
            return layer.context.build(VisionAttention, spec)

        self.kernel = kernel

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor:
        """Takes and returns [batch, tokens, heads, head_dim]. The runs lie end to end through the batch."""
        heads, size = query.shape[2:]
        if (repeats := heads // key.shape[2]) > 1:
            key, value = (x.repeat_interleave(repeats, 2) for x in (key, value))
        query_rows, keys, values = (
            x.flatten(0, 1) if x.stride(-1) == 1 else x.flatten(0, 1).contiguous()
            for x in (query, key, value)
        )
        attend = self.kernel(query.dtype, heads, size, scale)
        return attend(query_rows, keys, values, [length for length in lengths if length]).reshape(query.shape)


class OncePerPass:
    """Reads lengths from a tensor that many layers get, so that the host waits for it only once."""

    def __init__(self, read: Callable[[Tensor], list[int] | None]) -> None:
        self._read = read
        self._known: list[tuple[Tensor, list[int] | None, set[int]]] = []

    def __call__(self, tensor: Tensor, reader: object) -> list[int] | None:
        # A layer that comes again is in another pass, for which the tensor may have been filled anew.
        self._known = [entry for entry in self._known if not (entry[0] is tensor and id(reader) in entry[2])]
        entry = next((entry for entry in self._known if entry[0] is tensor), None)
        if entry is None:
            # A tower may alternate between windows and whole images.
            self._known = [*self._known[-1:], entry := (tensor, self._read(tensor), set())]
        entry[2].add(id(reader))
        return entry[1]


_lengths = OncePerPass(lambda starts: [stop - start for start, stop in pairwise(starts.tolist())])


def bind_attention(layer: Layer) -> None:
    module: MMEncoderAttention = layer.module
    attend = TowerAttention(layer)

    def forward(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        # These two repeat what `cu_seqlens` says.
        max_seqlen: Any = None,
        sequence_lengths: Any = None,
        **others: Any,
    ) -> Any:
        refuse_unknown(layer.name, others)
        batch, tokens = query.shape[:2]
        if key.shape[1] != tokens:
            fallbacks.record_engine_code(VisionAttention.name, "a tower's queries attend to other tokens")
            return module.forward_native(query, key, value, cu_seqlens)
        lengths = [tokens] if cu_seqlens is None else _lengths(cu_seqlens, module) or []
        if sum(lengths) == tokens:
            lengths = lengths * batch
        queries, keys, values = (x.reshape(batch, tokens, -1, module.head_size) for x in (query, key, value))
        return attend(queries, keys, values, lengths, module.scale).reshape(query.shape)

    attend.kernel(layer.dtype, module.num_heads, module.head_size, module.scale)
    # `forward` stays, because a subclass may do more there.
    module._forward_method = forward
