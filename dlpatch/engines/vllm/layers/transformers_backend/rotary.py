"""Transformers' rotary embeddings: a module computes each step's angles, and a function applies them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.elementwise import first_halves
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.rotary import dynamic_frequencies, sequence_lengths
from dlpatch.engines.vllm.rope_lengths import depends_on_length
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import Rotary, RotarySpec
from dlpatch.kernels.ops.rotary import rotate_pairs

__all__ = ["KernelRotation", "Samples", "bind_angles", "computes_angles", "sample_angles"]

#: The cos and sin of a few positions, on the host, from each of a model's rotary embeddings.
Samples = list[tuple[Tensor, Tensor]]


def computes_angles(module: Any) -> bool:
    return hasattr(module, "rope_type") and hasattr(module, "max_seq_len_cached")


def bind_angles(layer: Layer) -> None:
    """Leaves the angles to transformers, unless they depend on the length. It would take the batch's."""
    module = layer.module
    by_length = {
        layer_type: _frequencies(module, parameters, layer_type)
        for layer_type, parameters in _parameters_by_layer_type(module).items()
        if depends_on_length(parameters)
    }
    own_forward = module.forward

    def forward(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        if layer_type not in by_length:
            return own_forward(x, position_ids, layer_type)
        angles = position_ids[..., None] * by_length[layer_type](sequence_lengths(position_ids))
        angles = torch.cat((angles, angles), -1)
        scale = getattr(module, f"{layer_type}_attention_scaling" if layer_type else "attention_scaling")
        return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)

    if by_length:
        module.forward = forward
    elif "layer_type" not in inspect.signature(own_forward).parameters:
        _tabulate(layer)


def _tabulate(layer: Layer) -> None:
    """Computes every position's angles once, as vLLM's own models do. A step then takes one op, not ten."""
    module, own_forward, config = layer.module, layer.module.forward, get_current_vllm_config()
    if compat.position_axes(config.model_config) or len(inspect.signature(own_forward).parameters) != 2:
        return
    device = layer.context.device.torch_device
    # Drafts may reach past the context.
    length = config.model_config.max_model_len + config.num_speculative_tokens + 1
    like = torch.zeros(1, dtype=layer.dtype, device=device)
    angles = own_forward(like, torch.arange(length, device=device)[None])
    if not isinstance(angles, tuple) or [x.shape[:-1] for x in angles] != [(1, length)] * 2:
        return
    module.register_buffer("dlpatch_angles", torch.cat(angles, -1)[0], persistent=False)

    def forward(x: Tensor, position_ids: Tensor) -> Any:
        if x.dtype != layer.dtype or position_ids.dim() != 2:
            return own_forward(x, position_ids)
        return torch.nn.functional.embedding(position_ids, module.dlpatch_angles).chunk(2, -1)

    module.forward = forward


def sample_angles(decoder: Any, layer: Layer) -> Samples:
    device = layer.context.device.torch_device
    x, positions = torch.zeros(1, device=device), torch.arange(1, 6, device=device)[None]
    if axes := compat.position_axes(get_current_vllm_config().model_config):
        positions = positions.expand(axes, 1, -1)
    samples = []
    for module in filter(computes_angles, decoder.modules()):
        takes_type = "layer_type" in inspect.signature(module.forward).parameters
        for layer_type in _parameters_by_layer_type(module):
            angles = module(x, positions, *[layer_type] * takes_type)
            # Some models give one complex tensor.
            if isinstance(angles, tuple):
                samples.append((angles[0].float().cpu(), angles[1].float().cpu()))
    return samples


class KernelRotation:
    """Stands for a function `(query, key, cos, sin)` of a model, on heads [1, heads, tokens, size].

    Models pair the channels in several ways under one name. So the function is tried on sample angles, and
    the op serves it only if it gives the same result.
    """

    def __init__(self, function: Callable[..., Any], name: str, layer: Layer, samples: Samples) -> None:
        self._function, self._name, self._layer, self._samples = function, name, layer, samples
        self._forms: dict[tuple[int, int], tuple[Rotary, bool] | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        form = None if kwargs or len(args) != 4 else self._form(*args)
        if form is None:
            fallbacks.record_engine_code(Rotary.name, f"{self._name} rotates in a way that no op covers")
            return self._function(*args, **kwargs)
        kernel, regroups = form
        return _rotate(kernel, regroups, *args)

    def _form(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Rotary, bool] | None:
        if (query.ndim, key.ndim, cos.ndim) != (4, 4, 3) or not query.dtype == key.dtype == self._layer.dtype:
            return None
        sizes = query.shape[-1], cos.shape[-1]
        if sizes not in self._forms:
            self._forms[sizes] = self._find_form(*sizes)
        return self._forms[sizes]

    def _find_form(self, head_dim: int, rotary_dim: int) -> tuple[Rotary, bool] | None:
        samples = [angles for angles in self._samples if angles[0].shape[-1] == rotary_dim]
        for interleaved, regroups in ((False, False), (True, False), (False, True)):
            spec = RotarySpec(
                dtype=self._layer.dtype, head_dim=head_dim, rotary_dim=rotary_dim, interleaved=interleaved
            )
            if samples and all(self._agrees(spec, regroups, *angles) for angles in samples):
                return self._layer.context.build(Rotary, spec), regroups
        return None

    def _agrees(self, spec: RotarySpec, regroups: bool, cos: Tensor, sin: Tensor) -> bool:
        def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
            return rotate_pairs(query, cos, sin, spec), rotate_pairs(key, cos, sin, spec)

        shape = (2, 1, 2, cos.shape[1], spec.head_dim)
        query, key = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        ours = _rotate(reference, regroups, query, key, cos, sin)
        return all(map(partial(torch.allclose, atol=1e-5), ours, self._function(query, key, cos, sin)))


def _rotate(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    regroups: bool,
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, Tensor]:
    query, key = query[0].transpose(0, 1), key[0].transpose(0, 1)
    if regroups:
        # DeepSeek's form pairs neighbours, and returns the first of each pair before all the second ones.
        query, key = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (query, key))
    query, key = kernel(query, key, *first_halves(cos, sin))
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def _parameters_by_layer_type(module: Any) -> dict[str | None, dict[str, Any]]:
    parameters = module.config.rope_parameters
    if isinstance(module.rope_type, dict):
        return {layer_type: parameters[layer_type] for layer_type in module.rope_type}
    return {None: parameters}


def _frequencies(
    module: Any, parameters: dict[str, Any], layer_type: str | None
) -> Callable[[Tensor], Tensor]:
    """Returns the function from the tokens' lengths to their frequencies."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    plain = getattr(module, f"{layer_type}_original_inv_freq" if layer_type else "original_inv_freq")
    if parameters["rope_type"] == "dynamic":
        trained = module.config.max_position_embeddings
        return partial(dynamic_frequencies, plain, trained_length=trained, factor=parameters["factor"])
    trained = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS["longrope"](module.config, seq_len=trained + 1, layer_type=layer_type)
    long = long.to(plain.device)
    return lambda lengths: torch.where(lengths[..., None] > trained, long, plain)
