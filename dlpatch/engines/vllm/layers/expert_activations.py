"""The activations of vLLM's experts in plain torch. vLLM's own are CUDA or Triton kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from dlpatch.engines.shared.layers.experts import PLAIN_ACTIVATIONS, clamped_swiglu, soft_cap
from dlpatch.engines.vllm import compat

__all__ = ["INTERLEAVED", "clamp_of", "plain_activation"]

#: The activation whose gates and values alternate.
INTERLEAVED = "swigluoai"
# The values that vLLM's kernels have built in.
_DEFAULT_LIMIT, _OAI_ALPHA = 7.0, 1.702


def _setting(config: Any, field: str, default: Any = None) -> Any:
    value = compat.ACTIVATION_SETTINGS[field].read(config)
    return default if value is None else value


def clamp_of(name: str, config: Any) -> dict[str, Any] | None:
    """Returns the arguments of `clamped_swiglu`, or None for another activation."""
    setting = partial(_setting, config)
    limit = setting("swiglu_limit")
    if name == INTERLEAVED:
        return {"limit": _DEFAULT_LIMIT, "alpha": _OAI_ALPHA, "beta": 1.0}
    if name == "swigluoai_uninterleave":
        return {"limit": limit, "alpha": setting("swiglu_alpha", 1.0), "beta": setting("swiglu_beta", 0.0)}
    return {"limit": limit} if name == "silu" and limit else None


def plain_activation(name: str, config: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns the function of the first projection's output, or None if `name` is unknown.

    `config` is vLLM's `FusedMoEConfig`, which has more of the settings in later releases.
    """
    setting = partial(_setting, config)
    if clamp := clamp_of(name, config):
        function: Callable[..., Tensor] = partial(clamped_swiglu, **clamp)
        return (lambda x: function(x[..., ::2], x[..., 1::2])) if name == INTERLEAVED else _gated(function)
    if name == "swiglustep":
        limit = setting("swiglu_limit") or _DEFAULT_LIMIT
        return _gated(lambda gate, up: functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit))
    if name == "situ":
        gate_cap, up_cap = setting("activation_situ_beta"), setting("activation_situ_linear_beta")
        return _gated(lambda gate, up: soft_cap(gate, gate_cap) * gate.sigmoid() * soft_cap(up, up_cap))
    plain = PLAIN_ACTIVATIONS.get(name.removesuffix("_no_mul"))
    if plain is None or name.endswith("_no_mul"):
        return plain
    return _gated(lambda gate, up: plain(gate) * up)


def _gated(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: combine(*x.float().chunk(2, -1)).to(x.dtype)
