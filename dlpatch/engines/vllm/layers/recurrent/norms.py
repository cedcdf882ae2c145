"""The gated norms that follow the recurrent ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer, PlainTorch, exactly
from dlpatch.engines.shared.layers.elementwise import GatedActivation
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import GatedNormSpec, GatedRmsNorm

__all__ = ["BINDINGS"]


def _bind_gated_norm(layer: Layer) -> None:
    module: RMSNormGated = layer.module
    size = len(module.weight)
    spec = GatedNormSpec(
        dtype=layer.dtype,
        size=size,
        eps=module.eps,
        groups=size // (module.group_size or size),
        activation="sigmoid" if module.activation == "sigmoid" else "silu",
        gate_first=not module.norm_before_gate,
    )
    norm = layer.context.build(GatedRmsNorm, spec)

    def forward(x: Tensor, z: Tensor | None = None, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        return module.forward_native(x) if z is None else norm(x, z, module.weight)

    module.forward = forward


def _bind_mamba2_norm(layer: Layer) -> PlainTorch | None:
    module: Mixer2RMSNormGated = layer.module
    if not module.use_rms_norm:
        activation = GatedActivation(layer.context, "silu")
        module.forward = lambda x, gate: activation(torch.cat((gate, x), -1))
        return None
    # Falcon-H1 may ask for the other order, which vLLM ignores.
    config = get_current_vllm_config().model_config.hf_text_config
    gate_first = not (config.model_type == "falcon_h1" and config.mamba_norm_before_gate)
    if module.n_groups % module.tp_size:
        if not gate_first:
            SUPPORT.refuse_op("a norm before the gate whose group spans several ranks", layer.name)
        return PlainTorch(GatedRmsNorm.name, "the group of a Mamba2 norm spans several ranks")
    spec = GatedNormSpec(
        dtype=layer.dtype,
        size=module.per_rank_hidden_size,
        eps=module.variance_epsilon,
        groups=module.n_groups // module.tp_size,
        gate_first=gate_first,
    )
    norm = layer.context.build(GatedRmsNorm, spec)
    module.forward = lambda x, gate: norm(x, gate, module.weight)
    return None


BINDINGS = (
    Binding(
        exactly(RMSNormGated),
        _bind_gated_norm,
        constructors=[
            Constructor(RMSNormGated, "hidden_size eps group_size norm_before_gate device dtype activation")
        ],
    ),
    Binding(
        exactly(Mixer2RMSNormGated),
        _bind_mamba2_norm,
        constructors=[Constructor(Mixer2RMSNormGated, "full_hidden_size full_n_groups use_rms_norm eps")],
    ),
)
