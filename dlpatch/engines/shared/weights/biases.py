"""Adds the biases that a quantiser gave to layers which have none in the architecture.

ModelSlim's asymmetric smoothing shifts the output of a norm, and undoes that in the projections after it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.engines.shared.weights import names
from dlpatch.errors import UnsupportedError
from dlpatch.kernels import fallbacks

__all__ = ["FUSED", "add_biases"]

#: The parts of each layer that some engine fuses.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    **dict.fromkeys(("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"), ("q_a_proj", "kv_a_proj_with_mqa")),
}


def add_biases(
    model: torch.nn.Module, checkpoint: Checkpoint, add_to_linear: Callable[[Any], bool] | None = None
) -> None:
    """Gives a bias to each layer that has one only in the checkpoint. Call it before the weights load.

    `add_to_linear` returns False for a module that is no linear layer. The default knows vLLM's kind.
    """
    for name, module in model.named_modules():
        parent, dot, leaf = name.rpartition(".")
        is_stored = any(checkpoint.has_bias(parent + dot + it) for it in (leaf, *FUSED.get(leaf, ())))
        if not is_stored or getattr(module, "bias", None) is not None:
            continue
        if _add_to_norm(module) or (add_to_linear or _add_to_linear)(module):
            vars(module)["has_added_bias"] = True
            block = names.numbered_part(name) or parent
            _require_call(name, module, model.get_submodule(block.rstrip(".")))


def _require_call(name: str, module: Any, block: torch.nn.Module) -> None:
    """Some models read a layer's weight instead of calling it, and would drop the bias."""

    def stop_watching(*_: Any) -> None:
        for hook in hooks:
            hook.remove()

    def refuse(*_: Any) -> None:
        # Symmetric smoothing writes biases of zeros.
        if not module.bias.cpu().any():
            return stop_watching()
        raise UnsupportedError(
            f"The checkpoint gives a bias to {name}, but this model uses only that layer's weight. "
            "The answers would be wrong. Choose a checkpoint with symmetric smoothing."
        )

    hooks = [module.register_forward_hook(stop_watching), block.register_forward_hook(refuse)]


def _add_to_norm(norm: Any) -> bool:
    if "RMSNorm" not in type(norm).__name__ or not isinstance(getattr(norm, "weight", None), Tensor):
        return False
    norm.bias = torch.nn.Parameter(torch.zeros_like(norm.weight), requires_grad=False)
    norm.register_forward_hook(_shift)
    fallbacks.record_engine_code(fallbacks.LAYER, "the bias after an RMS norm has no op")
    return True


def _shift(norm: Any, inputs: Any, output: Any) -> Any:
    # A norm that was given a residual also returns the sum, which gets no bias.
    return output + norm.bias if isinstance(output, Tensor) else (output[0] + norm.bias, *output[1:])


def _add_to_linear(linear: Any) -> bool:
    if getattr(linear, "skip_bias_add", None) is not False:
        return False
    size = getattr(linear, "output_size_per_partition", linear.output_size)
    linear.bias = torch.nn.Parameter(linear.weight.new_zeros(size), requires_grad=False)
    vars(linear.bias).update(output_dim=0, weight_loader=linear.weight_loader)
    return True
