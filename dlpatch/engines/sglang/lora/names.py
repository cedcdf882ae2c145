"""Gives SGLang an adapter's tensors under the names, and in the sets, that its loader expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.utils import get_layer_id
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import Tensor

from dlpatch.engines.shared.lora.reading import (
    Adapter,
    Factors,
    is_in_decoder,
    is_same_weight,
    refuse_adapter,
)

__all__ = ["tensors_for", "widths_of"]

_VOCABULARY_LAYERS = ("embed_tokens", "lm_head", "unembed_tokens")
_ATTENTION = ("q_proj", "k_proj", "v_proj")
_LATENT = ("q_a_proj", "kv_a_proj_with_mqa")


def widths_of(layer: QKVParallelLinear) -> list[int]:
    """Returns the outputs of the query, the key and the value in a checkpoint."""
    return [heads * layer.head_size for heads in (layer.total_num_heads, *[layer.total_num_kv_heads] * 2)]


def tensors_for(adapter: Adapter, model: torch.nn.Module, layers: int) -> dict[str, Tensor]:
    """Returns all factors in the adapter's highest rank. Refuses those that SGLang would drop at once."""
    modules = {name: it for name, it in model.named_modules(remove_duplicate=False) if is_in_decoder(name)}
    for name in adapter.factors:
        number = get_layer_id(name)
        has_place = name.endswith(_VOCABULARY_LAYERS) if number is None else number < layers
        if not (has_place and is_in_decoder(name)):
            refuse_adapter(adapter.name, f"SGLang has no place for its factors of {name}")
    for name, copy in adapter.copies.items():
        if not _is_own_weight(name.rpartition(".")[2], copy, modules):
            refuse_adapter(
                adapter.name, f"its whole weight of {name} is not the model's, and would be ignored"
            )
    rank = adapter.rank
    tensors: dict[str, Tensor] = {}
    for name, factors in (_missing_parts(adapter.factors, modules) | adapter.factors).items():
        padded = factors.with_rank(rank)
        tensors |= {f".{name}.lora_A.weight": padded.down, f".{name}.lora_B.weight": padded.up}
    return tensors


def _is_own_weight(leaf: str, copy: Tensor, modules: Mapping[str, Any]) -> bool:
    """Compares this rank's rows. Another stage may have the layer, and a tied model only the embedding."""
    named = [it for kind in (leaf, "embed_tokens") for name, it in modules.items() if name.endswith(kind)]
    if not named:
        return False
    for layer in named[0].modules():
        if isinstance(layer, VocabParallelEmbedding):
            start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
            return is_same_weight(copy[start:end], layer.weight[: end - start])
    return all(is_same_weight(copy, weight) for weight in named[0].parameters())


def _missing_parts(given: Mapping[str, Factors], modules: Mapping[str, Any]) -> dict[str, Factors]:
    """Returns zeros for the other parts of each fused layer. SGLang drops a part, or fails, without them."""
    fused = {get_layer_id(name): it for name, it in modules.items() if isinstance(it, QKVParallelLinear)}
    latent = {
        get_layer_id(name): it for name, it in modules.items() if hasattr(it, "fused_qkv_a_proj_with_mqa")
    }
    has_gates = not any(
        name.endswith(".up_proj") or (isinstance(it, FusedMoE) and not it.moe_runner_config.is_gated)
        for name, it in modules.items()
    )
    zeros = {}
    for name, factors in given.items():
        (stem, _, leaf), down = name.rpartition("."), torch.zeros_like(factors.down)
        if leaf in _ATTENTION and (layer := fused.get(get_layer_id(name))):
            for part, width in zip(_ATTENTION, widths_of(layer), strict=True):
                zeros[f"{stem}.{part}"] = Factors(down, down.new_zeros(width, factors.rank))
        elif leaf in _LATENT and (attention := latent.get(get_layer_id(name))):
            widths = attention.q_lora_rank, attention.kv_lora_rank + attention.qk_rope_head_dim
            for part, width in zip(_LATENT, widths, strict=True):
                zeros[f"{stem}.{part}"] = Factors(down, down.new_zeros(width, factors.rank))
        elif leaf in ("up_proj", "w3") and has_gates:
            gate = "gate_proj" if leaf == "up_proj" else "w1"
            zeros[f"{stem}.{gate}"] = Factors(down, torch.zeros_like(factors.up))
    return zeros
