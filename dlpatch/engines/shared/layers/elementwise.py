"""Norms, gated activations and rotary embeddings, in the form in which engines call them."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.kernels import contracts
from dlpatch.kernels.ops.activation import Activation

__all__ = ["GatedActivation", "Norm", "Rotation", "first_halves", "rotate", "step_angles"]


class Norm:
    """An RMS norm that first adds the residual, if it gets one."""

    def __init__(self, context: Context, spec: contracts.NormSpec) -> None:
        self._norm = context.build(contracts.RmsNorm, spec)
        self._add_norm = context.build(contracts.AddRmsNorm, spec)

    def __call__(
        self, x: Tensor, weight: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        # Gemma 3n normalises slices of a transposed tensor.
        x = x if x.stride(-1) == 1 else x.contiguous()
        return self._norm(x, weight) if residual is None else self._add_norm(x, residual, weight)


class GatedActivation:
    """A gated activation that chooses its kernel by its input, because engines' layers have no width."""

    def __init__(self, context: Context, activation: Activation) -> None:
        self._context = context
        self._activation = activation
        self._kernels: dict[tuple[torch.dtype, int], contracts.GatedActivation] = {}

    def __call__(self, x: Tensor) -> Tensor:
        key = x.dtype, x.shape[-1]
        if key not in self._kernels:
            spec = contracts.ActivationSpec(dtype=x.dtype, size=x.shape[-1] // 2, activation=self._activation)
            self._kernels[key] = self._context.build(contracts.GatedActivation, spec)
        return self._kernels[key](x)


class Rotation:
    """A rotary op that chooses its kernel by its inputs, because engines' layers do not know the heads."""

    def __init__(
        self,
        context: Context,
        contract: type[contracts.Rotary | contracts.MultimodalRotary],
        spec: contracts.RotarySpec,
    ) -> None:
        self.name, self.spec = contract.name, spec
        self._kernel = cache(lambda *heads: context.build(contract, replace(spec, heads=heads)))

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernel(query.shape[1], key.shape[1])(query, key, cos, sin)


def step_angles(embedding: Any, positions: Tensor, memo: dict[Any, Any]) -> tuple[Tensor, ...]:
    """Returns cos and sin from the embedding's `cos_sin_cache`.

    The layers of a model share one embedding, so `memo`, which is the batch's, keeps them for the step.
    """
    looked_up, angles = memo.get(embedding, (None, ()))
    if looked_up is not positions:
        angles = torch.nn.functional.embedding(positions, embedding.cos_sin_cache).chunk(2, -1)
        memo[embedding] = positions, angles
    return tuple(angles)


@lru_cache(maxsize=2)
def first_halves(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turns angles that are given twice, [tokens, 2 * pairs] or [1, tokens, 2 * pairs], into [tokens, pairs].

    Each layer of a step gets the same two objects, so that a kernel can reuse what it derives from them.
    """
    cos, sin = (x[0] if x.dim() == 3 else x for x in (cos, sin))
    return cos[:, : cos.shape[1] // 2], sin[:, : sin.shape[1] // 2]


def rotate(
    kernel: Rotation | contracts.Rotary, query: Tensor, key: Tensor, *angles: Tensor
) -> tuple[Tensor, Tensor]:
    """Rotates a query and a key that have a row for each token, and keeps their shapes."""
    by_head = (angles[0].shape[-2], -1, kernel.spec.head_dim)
    rotated_query, rotated_key = kernel(query.view(by_head), key.view(by_head), *angles)
    return rotated_query.reshape(query.shape), rotated_key.reshape(key.shape)
