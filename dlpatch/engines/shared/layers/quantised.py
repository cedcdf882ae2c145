"""Reads quantised checkpoints into the form that the contracts' `prepare` takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

__all__ = ["awq_lacks", "compressed_tensors_lacks", "unpack_awq"]

# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `W4A16Linear.prepare`, from AWQ's [in, out/8], [groups, out/8] and [groups, out]."""
    return _unpack(qweight), _unpack(qzeros), scales.T.contiguous()


def _unpack(words: Tensor) -> Tensor:
    # On the host, since not every device shifts bits.
    host = words.cpu()
    columns = torch.stack([(host >> 4 * nibble & 15).to(torch.uint8) for nibble in _AWQ_NIBBLES], -1)
    return columns.flatten(1).T.contiguous().to(words.device)


def awq_lacks(config: Mapping[str, Any]) -> str | None:
    """The op that this `quantization_config` needs, if `W4A16Linear` cannot serve it."""
    bits = config.get("bits", config.get("w_bit"))
    if bits != 4:
        return f"{bits}-bit AWQ linear"
    if not config.get("zero_point", True):
        return "AWQ linear without zero points"
    if (version := str(config.get("version", "gemm")).lower()) != "gemm":
        return f"AWQ linear in the {version} layout"
    return "a quantised output head" if config.get("lm_head") else None


def compressed_tensors_lacks(config: Mapping[str, Any]) -> str | None:
    """The op that this `quantization_config` needs, if `W8A8Linear` cannot serve it."""
    for key, op in (("kv_cache_scheme", "a quantised KV cache"), ("transform_config", "rotated linear")):
        if config.get(key):
            return op
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse linear"
    for group in config.get("config_groups", {}).values():
        weights, inputs = _describe(group.get("weights")), _describe(group.get("input_activations"))
        if (weights, inputs) != ("symmetric int8 by channel", "dynamic symmetric int8 by token"):
            return f"linear with {weights} weights and {inputs} inputs"
    return None


def _describe(scheme: Mapping[str, Any] | None) -> str:
    if not scheme:
        return "unquantised"
    kind = "symmetric" if scheme.get("symmetric", True) else "asymmetric"
    number = {"float": "FP"}.get(scheme.get("type", "int"), "int")
    described = f"{kind} {number}{scheme.get('num_bits')} by {scheme.get('strategy')}"
    return f"dynamic {described}" if scheme.get("dynamic") else described
