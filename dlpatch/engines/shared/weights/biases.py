"""Adds the biases that a quantiser gave to layers which have none in the architecture.

ModelSlim's asymmetric smoothing shifts the output of a norm, and undoes that in the projections after it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.kernels import fallbacks

__all__ = ["add_biases", "add_to_norm", "lacking_bias"]

# Only the layers that every model calls. Some read the weights of other layers directly, such as those of
# latent attention, and would drop a bias. A checkpoint with such a bias is refused, since it stays unused.
_NORMS = ("input_layernorm", "post_attention_layernorm")
_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"), ()),
}


def add_biases(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    """Gives a bias to each layer that has one only in the checkpoint. Call it before the weights load.

    The linear layers must have the members of vLLM's, as SGLang's do.
    """
    for leaf, module in lacking_bias(model, checkpoint):
        if leaf in _NORMS and isinstance(getattr(module, "weight", None), Tensor):
            add_to_norm(module)
        elif leaf in _PROJECTIONS and getattr(module, "skip_bias_add", None) is False:
            _add_to_linear(module)


def lacking_bias(model: torch.nn.Module, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    """Yields each module that has a bias only in the checkpoint, with the last part of its name."""
    for name, module in model.named_modules():
        parent, dot, leaf = name.rpartition(".")
        is_stored = any(checkpoint.has_bias(parent + dot + it) for it in (leaf, *_PROJECTIONS.get(leaf, ())))
        if is_stored and getattr(module, "bias", None) is None:
            yield leaf, module


def add_to_norm(norm: Any) -> None:
    norm.bias = torch.nn.Parameter(torch.zeros_like(norm.weight), requires_grad=False)
    norm.has_added_bias = True
    norm.register_forward_hook(_shift)
    fallbacks.record_engine_code(fallbacks.LAYER, "the bias after an RMS norm has no op")


def _shift(norm: Any, inputs: Any, output: Any) -> Any:
    # A norm that was given a residual also returns the sum, which gets no bias.
    return output + norm.bias if isinstance(output, Tensor) else (output[0] + norm.bias, *output[1:])


def _add_to_linear(linear: Any) -> None:
    size = getattr(linear, "output_size_per_partition", linear.output_size)
    linear.bias = torch.nn.Parameter(linear.weight.new_zeros(size), requires_grad=False)
    linear.has_added_bias = True
    vars(linear.bias).update(output_dim=0, weight_loader=linear.weight_loader)
