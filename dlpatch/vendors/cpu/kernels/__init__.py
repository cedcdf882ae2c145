"""The op contracts on the native library. Each names its operands in the order of native/check.c."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import contracts as ops
from dlpatch.vendors.cpu.launch import Kernel, KernelError, header, run

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_NIBBLE_UNIT = 32
_LINEAR, _W8A8, _W4A16 = header(Kernel.LINEAR), header(Kernel.W8A8_LINEAR), header(Kernel.W4A16_LINEAR)
_CACHE_WRITE, _MIX_EXPERTS = header(Kernel.CACHE_WRITE), header(Kernel.MIX_EXPERTS)


def _rows(x: Tensor) -> Tensor:
    """[..., width] as [rows, width]."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _rows_of_heads(x: Tensor) -> Tensor:
    """[..., heads, width] as [rows, heads, width], which a slice of a fused projection is without a copy."""
    if x.dim() < 3:
        return _rows(x).unsqueeze(1)
    return x if x.dim() == 3 else x.flatten(0, -3)


def _writable(x: Tensor, other: Tensor) -> Tensor:
    """`x`, or a copy if writing to it would change another of its elements or `other`."""
    shared = 0 in x.stride() or x.data_ptr() == other.data_ptr()
    return x.clone(memory_format=torch.contiguous_format) if shared else x


def _project(settings: bytes, x: Tensor, bias: Tensor | None, weight: Tensor, *scales: Tensor) -> Tensor:
    output = x.new_empty((*x.shape[:-1], weight.shape[0]))
    run(settings, _rows(x), _rows(output), bias, weight, *scales)
    return output


class Linear(ops.Linear):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _project(_LINEAR, x, bias, weight)


class W8A8Linear(ops.W8A8Linear):
    def prepare(self, weight: Tensor, scale: Tensor) -> ops.Packed:
        return weight.contiguous(), scale.contiguous()

    def __call__(self, x: Tensor, packed: ops.Packed, bias: Tensor | None = None) -> Tensor:
        return _project(_W8A8, x, bias, *packed)


class W4A16Linear(ops.W4A16Linear):
    @classmethod
    def unsupported(cls, spec: ops.W4A16Spec) -> str | None:
        if spec.group_size % _NIBBLE_UNIT:
            return f"the group size {spec.group_size} is no multiple of {_NIBBLE_UNIT}"
        return None

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> ops.Packed:
        # The order of native/nibbles.h: [unit, word, byte of the word, nibble of the byte].
        low, high = weight.unflatten(1, (-1, 2, 2, 8)).permute(0, 1, 4, 2, 3).unbind(-1)
        groups = torch.stack((scales.float(), -scales.float() * zeros), -1)
        return (low + high * 16).flatten(1).contiguous(), groups.contiguous()

    def __call__(self, x: Tensor, packed: ops.Packed, bias: Tensor | None = None) -> Tensor:
        return _project(_W4A16, x, bias, *packed)


class RmsNorm(ops.RmsNorm):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.RMS_NORM, reals=[self.spec.eps])

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        run(self._settings, _rows_of_heads(x), _rows_of_heads(output), weight)
        return output


class AddRmsNorm(ops.AddRmsNorm):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.RMS_NORM, reals=[self.spec.eps])

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        residual = _writable(residual.contiguous(), x)
        rows = _rows_of_heads(x)
        run(self._settings, rows, rows, weight, _rows_of_heads(residual))
        return x, residual


def _rotate(settings: bytes, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query = _writable(query, key)
    key = _writable(key, query)
    run(settings, query, key, cos, sin)
    return query, key


class Rotary(ops.Rotary):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.ROTARY, [self.spec.interleaved])

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(self._settings, query, key, cos, sin)


class MultimodalRotary(ops.MultimodalRotary):
    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        settings = header(Kernel.ROTARY, [self.spec.interleaved])
        return _rotate(settings, query, key, self.merge_axes(cos), self.merge_axes(sin))


def _gate(settings: bytes, x: Tensor) -> Tensor:
    output = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    run(settings, _rows(x), _rows(output))
    return output


class GatedActivation(ops.GatedActivation):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.GATED_ACTIVATION, [_ACTIVATIONS.index(self.spec.activation)])

    def __call__(self, x: Tensor) -> Tensor:
        return _gate(self._settings, x)


class CacheWrite(ops.CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: ops.Batch
    ) -> None:
        run(_CACHE_WRITE, key, value, key_cache, value_cache, batch.slots)


class LatentCacheWrite(ops.LatentCacheWrite):
    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: ops.Batch
    ) -> None:
        run(_CACHE_WRITE, _rows_of_heads(latent), _rows_of_heads(rope), latent_cache, rope_cache, batch.slots)


def _attend(
    settings: bytes, query: Tensor, keys: Tensor, values: Tensor, batch: ops.Batch, *rope: Tensor
) -> Tensor:
    output = query.new_empty(query.shape)
    lookup = batch.block_table, batch.device_kv_lens
    run(settings, query, output, batch.device_query_starts, keys, values, *lookup, *rope)
    return output


class PagedAttention(ops.PagedAttention):
    @cached_property
    def _settings(self) -> bytes:
        spec = self.spec
        return header(Kernel.PAGED_ATTENTION, [spec.sliding_window or 0], [spec.scale, spec.soft_cap or 0])

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: ops.Batch,
    ) -> Tensor:
        return _attend(self._settings, query, key_cache, value_cache, batch)


class LatentAttention(ops.LatentAttention):
    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        batch: ops.Batch,
    ) -> Tensor:
        settings = header(Kernel.PAGED_ATTENTION, reals=[self.spec.scale])
        return _attend(settings, query_latent, latent_cache, latent_cache, batch, query_rope, rope_cache)


class VisionAttention(ops.VisionAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        starts = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device="cpu")
        output = query.new_empty(query.shape)
        run(header(Kernel.VISION_ATTENTION, reals=[self.spec.scale]), query, output, starts, key, value)
        return output


class MoeRouting(ops.MoeRouting):
    @cached_property
    def _settings(self) -> bytes:
        spec = self.spec
        rules = spec.scoring == "sigmoid", spec.renormalize, spec.groups, spec.top_groups, spec.biased
        return header(Kernel.MOE_ROUTING, rules, [spec.scale])

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], self.spec.top_k
        weights, ids = (
            logits.new_empty(shape, dtype=torch.float32),
            logits.new_empty(shape, dtype=torch.int32),
        )
        run(self._settings, logits, bias, weights, ids)
        return weights, ids


class Experts(ops.Experts):
    @cached_property
    def _settings(self) -> tuple[bytes, bytes]:
        activation = _ACTIVATIONS.index(self.spec.activation)
        return header(Kernel.EXPERT_LINEAR, [self.spec.held.start]), header(
            Kernel.GATED_ACTIVATION, [activation]
        )

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        held = len(self.spec.held)
        if not gate_up.shape[0] == down.shape[0] == held:
            raise KernelError(
                f"experts: expected weights of {held}, not {gate_up.shape[0]} and {down.shape[0]}"
            )
        project, activate = self._settings
        inner = x.new_empty((ids.numel(), gate_up.shape[1]))
        run(project, x, inner, ids, gate_up)
        inner = _gate(activate, inner)
        parts, output = x.new_empty((*ids.shape, down.shape[1])), x.new_empty(x.shape)
        run(project, inner, _rows(parts), ids, down)
        run(_MIX_EXPERTS, parts, output, weights)
        return output


KERNELS: tuple[type[ops.Op[Any]], ...] = (
    Linear,
    RmsNorm,
    AddRmsNorm,
    Rotary,
    GatedActivation,
    CacheWrite,
    PagedAttention,
    MoeRouting,
    Experts,
    LatentCacheWrite,
    LatentAttention,
    VisionAttention,
    MultimodalRotary,
    W8A8Linear,
    W4A16Linear,
)
