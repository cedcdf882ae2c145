"""Mamba2's mixer, which all of its hybrids share."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer, exactly
from dlpatch.engines.shared.layers.recurrent import ScanMixer
from dlpatch.engines.vllm.layers.recurrent.states import chain, has_float32_state, require_silu
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.kernels.contracts import ScanSpec

__all__ = ["BINDINGS"]

_CONSTRUCTOR = Constructor(
    MambaMixer2,
    "hidden_size ssm_state_size conv_kernel_size intermediate_size use_conv_bias use_bias n_groups num_heads "
    "head_dim rms_norm_eps activation use_rms_norm model_config cache_config quant_config prefix",
)


def _time_step_limit(config: Any) -> tuple[float, float] | None:
    """Returns the bounds that transformers puts on the time step. vLLM's own mixer has none."""
    if config.model_type == "zamba2":
        return config.time_step_min, math.inf
    low, high = getattr(config, "time_step_limit", None) or (0, math.inf)
    return (low, high) if low > 0 or high < math.inf else None


def _bind_mamba2(layer: Layer) -> None:
    module: MambaMixer2 = layer.module
    require_silu(layer, module.activation)
    spec = ScanSpec(
        dtype=layer.dtype,
        chain=chain(),
        heads=module.num_heads // module.tp_size,
        head_dim=module.head_dim,
        # vLLM has given each rank a copy of a single group.
        groups=module.n_groups // module.tp_size,
        state_size=module.ssm_state_size,
        float32_state=has_float32_state(layer),
        dt_limit=_time_step_limit(get_current_vllm_config().model_config.hf_text_config),
    )
    mixer, conv = ScanMixer(layer.context, spec, module.conv_kernel_size), module.conv1d
    widths = [module.tped_intermediate_size, module.tped_conv_size, module.tped_dt_size]

    def forward(hidden_states: Tensor, mup_vector: Tensor | None = None, **others: Any) -> Any:
        refuse_unknown(layer.name, others)
        projected = module.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = (projected * mup_vector).to(layer.dtype)
        gate, mixed, dt = projected.split_with_sizes(widths, -1)
        output = mixer(
            mixed,
            dt,
            conv_weight=conv.weight,
            conv_bias=conv.bias,
            a=module.A,
            d=module.D,
            dt_bias=module.dt_bias,
            states=module.kv_cache,
            batch=batch_of(module),
        )
        return module.out_proj(module.norm(output.flatten(1), gate))[0]

    module.forward = forward
    module.dlpatch_states = mixer.rows


BINDINGS = (Binding(exactly(MambaMixer2), _bind_mamba2, constructors=[_CONSTRUCTOR]),)
