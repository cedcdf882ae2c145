"""The activations of vLLM's experts in plain torch. vLLM's own are CUDA or Triton kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from dlpatch.engines.shared.layers.experts import PLAIN_ACTIVATIONS, clamped_swiglu, soft_cap
from dlpatch.engines.vllm import compat

__all__ = ["plain_activation"]

# The values that vLLM's kernels have built in.
_DEFAULT_LIMIT, _OAI_ALPHA = 7.0, 1.702


def plain_activation(name: str, config: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns the function of the first projection's output, or None if `name` is unknown.

    `config` is vLLM's `FusedMoEConfig`, which has more of the settings in later releases.
    """

    def setting(field: str, default: Any = None) -> Any:
        value = compat.ACTIVATION_SETTINGS[field].read(config)
        return default if value is None else value

    limit = setting("swiglu_limit")
    if name == "swigluoai":
        return lambda x: clamped_swiglu(x[..., ::2], x[..., 1::2], _DEFAULT_LIMIT, _OAI_ALPHA, 1.0)
    if name == "swigluoai_uninterleave":
        alpha, beta = setting("swiglu_alpha", 1.0), setting("swiglu_beta", 0.0)
        return _gated(partial(clamped_swiglu, limit=limit, alpha=alpha, beta=beta))
    if name == "silu" and limit:
        return _gated(partial(clamped_swiglu, limit=limit, alpha=1.0, beta=0.0))
    if name == "swiglustep":
        limit = limit or _DEFAULT_LIMIT
        return _gated(lambda gate, up: functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit))
    if name == "situ":
        gate_cap, up_cap = setting("activation_situ_beta"), setting("activation_situ_linear_beta")
        return _gated(lambda gate, up: soft_cap(gate, gate_cap) * gate.sigmoid() * soft_cap(up, up_cap))
    function = PLAIN_ACTIVATIONS.get(name.removesuffix("_no_mul"))
    if function is None or name.endswith("_no_mul"):
        return function
    return _gated(lambda gate, up: function(gate) * up)


def _gated(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: combine(*x.float().chunk(2, -1)).to(x.dtype)
