"""The kinds of paged attention that a layer's own arguments do not show."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_exec

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.attention import AlibiAttention
from dlpatch.engines.shared.layers.blocks import BlockAttention

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention

__all__ = ["own_kind"]


def own_kind(layer: RadixAttention) -> Any:
    """Returns what makes the layer's `CachedAttention`, if it has ALiBi or refines blocks by diffusion."""
    if (slopes := vars(layer).get("dlpatch_slopes")) is not None:
        return partial(AlibiAttention, by_head=slopes)
    if get_exec().dllm.dllm_algorithm is None:
        return None
    if layer.sliding_window_size > 0:
        SUPPORT.refuse_op("diffusion decoding with a window")
    return BlockAttention
