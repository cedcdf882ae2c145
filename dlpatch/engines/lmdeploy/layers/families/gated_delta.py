"""The three ops of a gated delta layer, and the pool that holds its states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.recurrent import Convolution
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.cache_engine.layout import CacheAllocation
    from lmdeploy.pytorch.engine.cache_engine.schema import CacheTensorSpec
    from lmdeploy.pytorch.models.qwen3_next import Qwen3NextGatedDeltaNet

    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata

__all__ = ["CausalConv1d", "DeltaRule", "GatedNorm", "StatesByLayer", "StepOfStates", "bind_qwen3_next"]


@dataclass(frozen=True)
class StatesByLayer:
    """Keeps the slots of each layer together, because the kernels need a layer's states to be contiguous."""

    specs: Sequence[CacheTensorSpec]
    is_host: bool

    def allocate(self, num_caches: int, device: torch.device | str) -> CacheAllocation:
        from lmdeploy.pytorch.engine.cache_engine.layout import CacheAllocation, CachePool

        # An op ignores the slot of a new sequence, and torch.empty pages use no RAM until they are written.
        make = torch.empty if self.is_host else torch.zeros
        pools = [
            make(spec.desc.shape[0], num_caches, *spec.desc.shape[1:], dtype=spec.desc.dtype, device=device)
            for spec in self.specs
        ]
        # The models expect the slots first, and turn the views back.
        views = tuple(pool.transpose(0, 1) for pool in pools)
        return CacheAllocation(tuple(CachePool(pool, entry_axis=1) for pool in pools), views)


class StepOfStates:
    """Gives the layers their view of a step, which is just its metadata."""

    def __init__(self, context: Context) -> None:
        """Takes a context like every implementation. It needs no kernel."""

    def forward(
        self, num_tokens: int, conv_kernel_size: int, state_ids: Tensor, attn_metadata: StepMetadata
    ) -> StepMetadata:
        return attn_metadata


def _chain(state: Tensor, dimensions: int) -> int:
    """Returns how many states a slot has. With drafts, they have an axis of their own after the slots."""
    return state.shape[1] if state.dim() > dimensions else 1


class CausalConv1d:
    _convolve: Convolution | None = None

    def __init__(self, context: Context) -> None:
        self._context = context

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, step: Any, activation: str
    ) -> Tensor:
        if self._convolve is None:
            if activation != "silu":
                SUPPORT.refuse_op(f"a convolution with the activation {activation}")
            spec = contracts.ConvSpec(
                dtype=x.dtype, channels=weight.shape[0], width=weight.shape[-1], chain=_chain(state, 3)
            )
            self._convolve = Convolution(self._context, spec)
        return self._convolve(x[0], weight, bias, state.flatten(0, -3), step.batch)[None]


class DeltaRule:
    _kernel: contracts.GatedDelta | None = None
    _rate: Tensor | None = None

    def __init__(self, context: Context) -> None:
        self._context = context

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        beta: Tensor,
        dt: Tensor,
        dt_bias: Tensor,
        rate: Tensor,
        state: Tensor,
        step: Any,
        kv_ratio: int,
        normalises: bool,
    ) -> Tensor:
        """`rate` is -exp(a_log), which the layer computes once for each set of weights."""
        if self._kernel is None:
            if not normalises:
                SUPPORT.refuse_op("the gated delta rule on queries and keys that are not normalised")
            spec = contracts.GatedDeltaSpec(
                dtype=query.dtype,
                key_heads=key.shape[2],
                value_heads=value.shape[2],
                key_dim=key.shape[3],
                value_dim=value.shape[3],
                float32_state=state.dtype == torch.float32,
                chain=_chain(state, 4),
            )
            self._kernel = self._context.build(contracts.GatedDelta, spec)
        if rate is not self._rate:
            self._rate, self._a_log = rate, rate.neg().log()
        batch: Batch = step.batch
        state = state.flatten(0, -4)
        output = self._kernel(query[0], key[0], value[0], dt[0], beta[0], self._a_log, dt_bias, state, batch)
        return output[None]


class GatedNorm(nn.Module):
    """Takes the place of the norm that lmdeploy imports from a library of Triton kernels."""

    def __init__(
        self, context: Context, size: int, eps: float, dtype: torch.dtype, device: Any, **options: Any
    ) -> None:
        super().__init__()
        refuse_unknown("FusedRMSNormGated", options, ["activation"])
        activation = options.get("activation", "silu").replace("swish", "silu")
        if activation not in ("silu", "sigmoid"):
            SUPPORT.refuse_op(f"a gated norm with the activation {activation}")
        self.weight = nn.Parameter(torch.empty(size, dtype=dtype, device=device), requires_grad=False)
        spec = contracts.GatedNormSpec(dtype=dtype, size=size, eps=eps, activation=activation)
        self._kernel = context.build(contracts.GatedRmsNorm, spec)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._kernel(x, gate, self.weight)


def bind_qwen3_next(layer: Layer) -> None:
    """The projections come grouped by key head. Three gathers sort them, where lmdeploy makes six copies."""
    module: Qwen3NextGatedDeltaNet = layer.module
    heads, ratio, value_dim = len(module.A_log) // module.kv_ratio, module.kv_ratio, module.head_v_dim

    def order(*sizes: int) -> Tensor:
        parts = torch.arange(heads * sum(sizes)).view(heads, -1).split_with_sizes(sizes, 1)
        return torch.cat([part.flatten() for part in parts]).to(module.A_log.device)

    key_dim, values = module.head_k_dim, ratio * value_dim
    of_heads, of_gates = order(key_dim, key_dim, values, values), order(ratio, ratio)
    convolved, gate_of_norm = of_heads.split_with_sizes([heads * (2 * key_dim + values), heads * values])

    def sort(mixed: Tensor, gates: Tensor) -> tuple[Tensor, ...]:
        gate = mixed.index_select(-1, gate_of_norm).unflatten(-1, (-1, value_dim))
        return mixed.index_select(-1, convolved), gate, *gates.index_select(-1, of_gates).chunk(2, -1)

    layer.module.fix_query_key_value_ordering = sort
