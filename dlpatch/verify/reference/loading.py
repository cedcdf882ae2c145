"""Loads a checkpoint into transformers, on the host."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from dlpatch.checkpoints.checkpoint import Checkpoint as Quantised
from dlpatch.errors import UnsupportedError
from dlpatch.verify.model.checkpoint import Checkpoint, text_config
from dlpatch.verify.model.cut import is_beside_decoder
from dlpatch.verify.reference.architecture import model_class
from dlpatch.verify.reference.corrections import correct
from dlpatch.verify.reference.rounding import Rounding
from dlpatch.verify.reference.weights import Dequantised, dequantise

__all__ = ["Loaded", "load"]

_FROM_THE_STACK = re.compile(r"\w+\.(\d+)\..*")
_CACHE_TENSOR = re.compile(r"(\.\w+_proj\.\w+|\.fa_\w\.\w+)$")

T = TypeVar("T")


@dataclass(frozen=True)
class Loaded:
    model: Any
    #: The checkpoint's tensors that transformers has no place for.
    unused: list[str]
    rounding: Rounding = field(default_factory=Rounding)
    #: The layers whose inputs are rounded only in the engine, because transformers has renamed them.
    unrounded: list[str] = field(default_factory=list)


def load(
    checkpoint: Checkpoint, dtype: torch.dtype, overrides: dict[str, Any], trust_remote_code: bool
) -> Loaded:
    """Raises `UnsupportedError` if transformers would have to make up a weight."""
    settings = _merged(checkpoint.config, overrides)
    kind = model_class(settings, checkpoint.folder, trust_remote_code)
    quantised = Quantised.open(checkpoint.folder)
    plain = dequantise(quantised, dtype) if quantised else None
    if plain:
        for part in (settings, text_config(settings)):
            part.pop("quantization_config", None)
            part.pop("compression_config", None)
    config = kind.config_class.from_dict(settings)
    # Only eager attention applies every soft cap, and only eager experts run in any dtype on any host.
    options = {"experts_implementation": "eager"} if hasattr(config, "_experts_implementation") else {}
    model, report = kind.from_pretrained(
        None if plain else checkpoint.folder,
        state_dict=plain.weights if plain else None,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedError(
            f"transformers finds no {missing[0]} in this checkpoint ({len(missing)} tensors are missing), "
            "so it is no reference for it. Check that the download is complete."
        )
    correct(model)
    loaded = Loaded(model.eval(), sorted(report["unexpected_keys"]))
    if quantised and plain:
        _add_arithmetic(loaded, quantised, plain, text_config(settings)[checkpoint.layers_key])
    return loaded


def _add_arithmetic(loaded: Loaded, checkpoint: Quantised, plain: Dequantised, layers: int) -> None:
    """Adds what the checkpoint's layers do besides their products."""
    modules = _of_decoder(loaded.model.named_modules(), layers)
    weights = _of_decoder(plain.weights.items(), layers)
    # Smoothing moves an offset into norms and projections that have no bias in the architecture.
    for short, name in _of_decoder(((name, name) for name in loaded.unused), layers).items():
        if short.endswith(".bias") and (module := modules.get(short.removesuffix(".bias"))) is not None:
            module.register_forward_hook(partial(_add_bias, weights[short]))
            loaded.unused.remove(name)
    loaded.unrounded.extend(loaded.rounding.add_to_layers(modules, _of_decoder(plain.inputs.items(), layers)))
    caches = ((_CACHE_TENSOR.sub("", min(it.names.values())), it) for it in checkpoint.cache.layers.values())
    for name, scales in _of_decoder(caches, layers).items():
        loaded.rounding.add_to_cache(modules.get(name), scales)


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = {**config, **overrides}
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            merged[key] = _merged(value, overrides.get(key) or {})
    return merged


def _of_decoder(named: Iterable[tuple[str, T]], layers: int) -> dict[str, T]:
    """Leaves out towers and draft layers, and the prefix before the layers, which transformers may change."""
    kept = {}
    for name, value in named:
        found = _FROM_THE_STACK.search(name)
        if not is_beside_decoder(name) and not (found and int(found[1]) >= layers):
            kept[found[0] if found else name] = value
    return kept


def _add_bias(bias: Tensor, module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output + bias.to(output.dtype)
