"""Binds what the Transformers backend leaves to transformers' code. vLLM's layers in it have their own rows.

Classes are matched by name, because importing the backend would slow down the start of every other model.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.transformers_backend import attention, residuals, rotary
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

__all__ = ["bind_backend_model", "is_backend_model"]

_BACKEND = "vllm.model_executor.models.transformers"


def is_backend_model(module: Any) -> bool:
    return any(
        cls.__module__ == f"{_BACKEND}.base" and cls.__name__ == "Base" for cls in type(module).__mro__
    )


def bind_backend_model(layer: Layer) -> None:
    model = layer.module
    decoder = model.model.get_decoder()
    # These are in a plain dict, where the binder would not find them.
    apart = compat.ATTENTION_INSTANCES.read(model, {})
    if apart:
        model.attention_layers = torch.nn.ModuleList(apart.values())
    samples = rotary.sample_angles(decoder, layer)
    for name, module in decoder.named_modules():
        if attention.calls_attention(module):
            vllm_attention = apart[module.layer_idx] if apart else module.attn
            attention.bind(replace(layer, module=module, name=name), vllm_attention, samples)
    residuals.fuse_residuals(decoder)
    if compat.position_axes(model.model_config) > 3:
        model.register_forward_pre_hook(_one_position_axis, with_kwargs=True)
    for module in decoder.modules():
        if found := compat.moe_runner_and_experts(module):
            _check_experts(found[1], decoder)
            if type(module).__module__ == f"{_BACKEND}.moe":
                _call_experts_directly(module)


def _one_position_axis(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The backend fails on more than three axes. It serves only text, whose axes are all the same."""
    return args, kwargs | {"positions": kwargs["positions"][0]}


def _check_experts(experts: RoutedExperts, decoder: Any) -> None:
    """The backend takes every expert to be a SwiGLU, whatever the model says."""
    if experts.activation.value != "silu":
        return
    for cls in vars(sys.modules[type(decoder).__module__]).values():
        if isinstance(cls, type) and "_apply_gate" in vars(cls) and not _is_plain_gate(cls):
            SUPPORT.refuse_op(f"the gate of {cls.__name__} in vLLM's Transformers backend")
    name = getattr(decoder.config, "hidden_act", None) or getattr(decoder.config, "hidden_activation", "silu")
    names = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
    known = {member.value: member for member in type(experts.activation)}
    if names.get(name, name) not in known:
        SUPPORT.refuse_op(f"experts with the activation {name}")
    experts.activation = known[names.get(name, name)]


def _is_plain_gate(experts_class: Any) -> bool:
    """Tries the gate of transformers' experts. One that reads a limit or the like fails for want of it."""
    x = torch.linspace(-50, 50, 16, dtype=torch.float32, device="cpu")[None]
    try:
        gated = experts_class._apply_gate(SimpleNamespace(act_fn=torch.tanh), x)
    except AttributeError:
        return False
    return torch.allclose(gated, x[:, :8].tanh() * x[:, 8:])


def _call_experts_directly(module: Any) -> None:
    """The backend calls experts that transformers routes as a custom op, which a graph cannot look into."""
    names = vars(sys.modules[type(module).__module__])
    run = names.get("_transformers_moe_forward") or names["transformers_moe_forward"]

    def forward(hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Any:
        return run(hidden_states, topk_ids.int(), topk_weights.float(), module.layer_name)

    module.forward = forward
