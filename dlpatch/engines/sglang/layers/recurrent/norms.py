"""The gated norms that follow a recurrent op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm as RMSNormGated
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from sglang.srt.layers.attention.mamba.mixer2_rms_norm_gated import Mixer2RMSNormGated

__all__ = ["bind_gated_norm", "bind_mixer_norm"]

_ACTIVATIONS: dict[str, Any] = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}


def bind_gated_norm(layer: Layer) -> None:
    module = layer.module
    if module.activation not in _ACTIVATIONS:
        SUPPORT.refuse_op(f"a norm that is gated by {module.activation}", layer.name)
    size, has_options = len(module.weight), isinstance(module, RMSNormGated)
    spec = contracts.GatedNormSpec(
        dtype=layer.dtype,
        size=size,
        eps=module.eps,
        groups=size // ((has_options and module.group_size) or size),
        activation=_ACTIVATIONS[module.activation],
        gate_first=has_options and not module.norm_before_gate,
    )
    _bind(layer, spec)


def bind_mixer_norm(layer: Layer) -> PlainTorch | None:
    module: Mixer2RMSNormGated = layer.module
    if not module.use_rms_norm or module.n_groups % module.tp_size:
        layer.module.forward = module.forward_native
        return PlainTorch(contracts.GatedRmsNorm.name, "a gate has no norm, or a group spans several ranks")
    spec = contracts.GatedNormSpec(
        dtype=layer.dtype,
        size=module.per_rank_hidden_size,
        eps=module.variance_epsilon,
        groups=module.n_groups // module.tp_size,
        gate_first=True,
    )
    _bind(layer, spec)
    return None


def _bind(layer: Layer, spec: contracts.GatedNormSpec) -> None:
    module, norm = layer.module, layer.context.build(contracts.GatedRmsNorm, spec)

    def forward(x: Tensor, gate: Tensor, **unknown: Any) -> Tensor:
        if unknown:
            refuse_unknown(layer.name, unknown)
        return norm(x, gate if gate.shape == x.shape else gate.reshape(x.shape), module.weight)

    module.forward = forward
