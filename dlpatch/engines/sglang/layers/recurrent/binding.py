"""The rows of the table of bindings that only a model with recurrent layers needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm as RMSNormGated
from sglang.srt.configs.hybrid_arch import (
    hybrid_gdn_config,
    hybrid_kda_config,
    mamba2_config,
    mambaish_config,
)
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.attention.mamba.mamba1 import MambaMixer1
from sglang.srt.layers.attention.mamba.mixer2_rms_norm_gated import Mixer2RMSNormGated
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.models.lfm2 import Lfm2ShortConv
from sglang.srt.models.lfm2_moe import Lfm2MoeShortConv
from sglang.srt.models.zaya import CCA

from dlpatch.engines.sglang.layers.caches import caches_of
from dlpatch.engines.sglang.layers.recurrent import convolutions, delta, mamba, norms
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.layers.arguments import Constructor
from dlpatch.engines.shared.layers.binder import Binding, exactly
from dlpatch.env import logger

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

__all__ = ["recurrent_bindings"]

_DELTA = Constructor(
    RadixLinearAttention,
    "layer_id num_q_heads num_k_heads num_v_heads head_q_dim head_k_dim head_v_dim conv_weights bias "
    "activation A_log dt_bias lower_bound",
)
_MIXER = "hidden_size use_conv_bias use_bias activation quant_config prefix"
_MAMBA2 = Constructor(MambaMixer2, f"{_MIXER} cache_params n_groups rms_norm_eps use_rms_norm reduce_results")
_MAMBA1 = Constructor(
    MambaMixer1, f"{_MIXER} intermediate_size state_size conv_kernel time_step_rank use_bc_dt_rms rms_eps"
)
_NORM = "hidden_size eps activation device dtype"
_NORMS = (
    Constructor(RMSNormGated, f"{_NORM} group_size norm_before_gate"),
    Constructor(FusedRMSNormGated, _NORM),
)
_MIXER_NORM = Constructor(Mixer2RMSNormGated, "full_hidden_size full_n_groups use_rms_norm eps")
_SHORT = [
    Constructor(each, "config layer_idx quant_config prefix") for each in (Lfm2ShortConv, Lfm2MoeShortConv)
]


def recurrent_bindings(config: ModelConfig) -> list[Binding]:
    """Returns rows that go before the others."""
    # SGLang's other kinds of linear attention use the same layer, with other arithmetic in their backend.
    if not (hybrid_gdn_config(config) or hybrid_kda_config(config) or mamba2_config(config)):
        SUPPORT.refuse_op("linear attention other than the gated delta rule and Mamba's scan")
    caches, is_wide = caches_of(config), _has_float32_state(config)

    def row(bind: Callable[..., Any], *constructors: Constructor) -> Binding:
        return Binding(exactly(*(each.layer_class for each in constructors)), bind, constructors=constructors)

    return [
        Binding(_holds_convolution, lambda layer: None),
        row(partial(delta.bind_delta, caches, is_wide), _DELTA),
        row(
            partial(mamba.bind_mamba2, caches, is_wide, mamba.time_step_limit(config.hf_text_config)), _MAMBA2
        ),
        row(partial(mamba.bind_mamba1, caches, is_wide), _MAMBA1),
        row(partial(convolutions.bind_short_convolution, caches), *_SHORT),
        Binding(exactly(CCA), partial(convolutions.bind_zaya, caches)),
        row(norms.bind_gated_norm, *_NORMS),
        row(norms.bind_mixer_norm, _MIXER_NORM),
    ]


def _holds_convolution(module: Any) -> bool:
    """SGLang keeps a convolution's weight in a linear layer, only to shard it."""
    return isinstance(module, LinearBase) and any(x.dim() == 3 for x in module.parameters(recurse=False))


def _has_float32_state(config: ModelConfig) -> bool:
    wanted = mambaish_config(config).mamba2_cache_params.dtype.temporal
    if wanted not in (torch.float32, config.dtype):
        logger.warning("Recurrent states stay in float32, because %s is not the model's dtype.", wanted)
    return bool(wanted != config.dtype or wanted == torch.float32)
