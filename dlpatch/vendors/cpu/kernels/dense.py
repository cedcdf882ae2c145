"""Linear, norms, rotary embedding and activations."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.cpu import launch
from dlpatch.vendors.cpu.kernels.shapes import as_head_rows, as_rows
from dlpatch.vendors.cpu.launch import Kernel, header

__all__ = ["ACTIVATIONS", "KERNELS", "gate", "project"]

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_LINEAR = header(Kernel.LINEAR)


def _writable(x: Tensor, other: Tensor) -> Tensor:
    """Returns `x`, or a copy if writing to it would change another of its elements or `other`."""
    shared = 0 in x.stride() or x.data_ptr() == other.data_ptr()
    return x.clone(memory_format=torch.contiguous_format) if shared else x


def project(settings: bytes, x: Tensor, bias: Tensor | None, weight: Tensor, *scales: Tensor) -> Tensor:
    output = x.new_empty((*x.shape[:-1], weight.shape[0]))
    launch.run(settings, as_rows(x), as_rows(output), bias, weight, *scales)
    return output


class Linear(contracts.Linear):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return project(_LINEAR, x, bias, weight)


class RmsNorm(contracts.RmsNorm):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.RMS_NORM, reals=[self.spec.eps])

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        launch.run(self._settings, as_head_rows(x), as_head_rows(output), weight)
        return output


class AddRmsNorm(contracts.AddRmsNorm):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.RMS_NORM, reals=[self.spec.eps])

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        residual = _writable(residual.contiguous(), x)
        rows = as_head_rows(x)
        launch.run(self._settings, rows, rows, weight, as_head_rows(residual))
        return x, residual


def _rotate(settings: bytes, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query = _writable(query, key)
    key = _writable(key, query)
    launch.run(settings, query, key, cos, sin)
    return query, key


class Rotary(contracts.Rotary):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.ROTARY, [self.spec.interleaved])

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(self._settings, query, key, cos, sin)


class MultimodalRotary(contracts.MultimodalRotary):
    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        settings = header(Kernel.ROTARY, [self.spec.interleaved])
        return _rotate(settings, query, key, self.merge_axes(cos), self.merge_axes(sin))


def gate(settings: bytes, x: Tensor) -> Tensor:
    output = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    launch.run(settings, as_rows(x), as_rows(output))
    return output


class GatedActivation(contracts.GatedActivation):
    @cached_property
    def _settings(self) -> bytes:
        return header(Kernel.GATED_ACTIVATION, [ACTIVATIONS.index(self.spec.activation)])

    def __call__(self, x: Tensor) -> Tensor:
        return gate(self._settings, x)


KERNELS = (Linear, RmsNorm, AddRmsNorm, Rotary, MultimodalRotary, GatedActivation)
