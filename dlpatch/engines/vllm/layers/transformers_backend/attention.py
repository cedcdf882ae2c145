"""Makes an attention module of transformers rotate on the kernels, and checks what it asks of vLLM."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.vllm.layers.transformers_backend.rotary import KernelRotation, Samples

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention.attention import Attention

    from dlpatch.engines.vllm.layers.attention import Impl

__all__ = ["bind", "calls_attention"]

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_ROTATIONS = re.compile(r"apply_\w*rot\w*")
# vLLM reads the first three itself. The others only pass through the module.
_KNOWN = ("scaling", "s_aux", "attention_instances", "dropout", "position_ids", "cache_position", "use_cache")


def calls_attention(module: Any) -> bool:
    function = _forward_function(module)
    return isinstance(function, FunctionType) and _REGISTRY in function.__code__.co_names


def bind(layer: Layer, vllm_attention: Attention, samples: Samples) -> None:
    """Gives this one module a forward with the same code, in which some global names mean something else."""
    module, config = layer.module, layer.module.config
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] == "chunked_attention":
        # The backend knows only full and sliding attention.
        vllm_attention.attention_chunk_size = config.attention_chunk_size

    function = _forward_function(module)
    names = dict(function.__globals__)
    names[_REGISTRY] = _CheckedRegistry(names[_REGISTRY], vllm_attention.impl, layer.name)
    for name in filter(_ROTATIONS.fullmatch, names.keys() & function.__code__.co_names):
        names[name] = KernelRotation(names[name], name, layer, samples)
    forward = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    forward.__kwdefaults__ = function.__kwdefaults__
    module.forward = MethodType(forward, module)


def _forward_function(module: Any) -> Any:
    return inspect.unwrap(getattr(module.forward, "__func__", module.forward))


class _CheckedRegistry:
    """Stands for transformers' registry of attention functions. vLLM's drops what it does not know."""

    def __init__(self, registry: Any, impl: Impl, layer_name: str) -> None:
        self._registry, self._layer_name = registry, layer_name
        self._as_built = {"sliding_window": impl.sliding_window, "softcap": impl.soft_cap, "is_causal": True}

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._checked(self._registry.get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._checked(self._registry[name])

    def _checked(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        def checked(
            module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
        ) -> Any:
            # Any other switch is off by default.
            differing = {
                name: option
                for name, option in options.items()
                if not isinstance(option, int | float) or option != self._as_built.get(name, False)
            }
            refuse_unknown(self._layer_name, differing | {"attention_mask": attention_mask}, _KNOWN)
            output, weights = attend(module, query, key, value, attention_mask, **options)
            # vLLM joins the heads, and a model may go on to normalise each of them.
            return output.reshape(1, query.shape[2], query.shape[1], -1), weights

        return checked
