"""The attention of encoders such as BERT. It has no cache, and each token sees its whole prompt."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from dlpatch.engines.sglang.layers import known
from dlpatch.engines.sglang.layers.attention import current_batch
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer
from dlpatch.errors import DlpatchError
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import VisionAttention, VisionAttentionSpec
from dlpatch.kernels.ops.attention import QUERIES_PER_CHUNK, attend

__all__ = ["ENCODER_BINDING"]


def _is_encoder_attention(module: Any) -> bool:
    return isinstance(module, RadixAttention) and module.attn_type.name != "DECODER"


def _bind(layer: Layer) -> None:
    module: RadixAttention = layer.module
    known.check_attention(module, layer.name)
    heads, size, reach = module.tp_q_head_num, module.qk_head_dim, module.sliding_window_size
    if module.v_head_dim != size or module.logit_cap:
        SUPPORT.refuse_op(
            "an encoder's attention with a soft cap, or with values of another size", layer.name
        )
    spec = VisionAttentionSpec(dtype=layer.dtype, heads=heads, head_dim=size, scale=module.scaling)
    attend_fully, repeats = layer.context.build(VisionAttention, spec), heads // module.tp_k_head_num

    def forward(q: Tensor, k: Tensor, v: Tensor, forward_batch: Any, **unknown: Any) -> Tensor:
        refuse_unknown(layer.name, unknown)
        if not (batch := current_batch()).is_fresh:
            raise DlpatchError("An encoder got only a part of a prompt, and has no cache for the rest.")
        query, key, value = (x.reshape(len(batch.slots), -1, size) for x in (q, k, v))
        lengths = list(batch.query_lens)
        if 0 < reach < max(lengths) - 1:
            fallbacks.record(VisionAttention.name, "a prompt is longer than the encoder's window")
            prompts = zip(*(x.split_with_sizes(lengths) for x in (query, key, value)), strict=True)
            return torch.cat([_attend_nearby(q, k, v, reach, spec.scale) for q, k, v in prompts]).flatten(1)
        if repeats > 1:
            key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
        return attend_fully(query, key, value, lengths).flatten(1)

    vars(module)["forward"], vars(module)["dlpatch_has_own_op"] = forward, True


def _attend_nearby(query: Tensor, key: Tensor, value: Tensor, reach: int, scale: float) -> Tensor:
    """Each token of one prompt sees `reach` tokens on either side."""
    places, results = torch.arange(len(query), device=query.device), []
    for start in range(0, len(query), QUERIES_PER_CHUNK):
        rows = slice(start, start + QUERIES_PER_CHUNK)
        seen = slice(max(0, start - reach), rows.stop + reach)
        mask = (places[rows, None] - places[seen]).abs() > reach
        results.append(attend(query[None, rows], key[None, seen], value[None, seen], mask[None], scale))
    return torch.cat(results)


ENCODER_BINDING = Binding(_is_encoder_attention, _bind, constructors=[known.ATTENTION])
