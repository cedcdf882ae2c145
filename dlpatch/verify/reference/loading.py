"""Loads a checkpoint into transformers, on the host."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlpatch.errors import UnsupportedError
from dlpatch.verify.model.checkpoint import Checkpoint, text_config
from dlpatch.verify.reference.architecture import model_class
from dlpatch.verify.reference.corrections import correct
from dlpatch.verify.reference.dequantise import FORMATS, dequantise

__all__ = ["Loaded", "load"]

_FROM_THE_STACK = re.compile(r"\w+\.\d+\..*")


@dataclass(frozen=True)
class Loaded:
    model: Any
    #: The modules that round their inputs to int8 in the engine.
    int8_layers: list[Any]
    #: The checkpoint's tensors that transformers has no place for.
    unused: list[str]


def load(
    checkpoint: Checkpoint, dtype: torch.dtype, overrides: dict[str, Any], trust_remote_code: bool
) -> Loaded:
    """Raises `UnsupportedError` if transformers would have to make up a weight."""
    settings = _merged(checkpoint.config, overrides)
    kind = model_class(settings, checkpoint.folder, trust_remote_code)
    plain = dequantise(checkpoint, dtype) if checkpoint.quantisation in FORMATS else None
    if plain:
        for part in (settings, text_config(settings)):
            part.pop("quantization_config", None)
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

    modules = {_short(name): module for name, module in model.named_modules()}
    unused = sorted(report["unexpected_keys"])
    if plain:
        # Smoothing moves an offset into norms and projections that have no bias in the architecture.
        weights = {_short(name): weight for name, weight in plain.weights.items()}
        for name in [name for name in unused if name.endswith(".bias")]:
            if (module := modules.get(_short(name).removesuffix(".bias"))) is not None:
                module.register_forward_hook(partial(_add_bias, weights[_short(name)].to(dtype)))
                unused.remove(name)
    names = map(_short, plain.int8_layers if plain else ())
    return Loaded(model.eval(), [modules[name] for name in names if name in modules], unused)


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = {**config, **overrides}
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            merged[key] = _merged(value, overrides.get(key) or {})
    return merged


def _short(name: str) -> str:
    """Leaves out the prefix before the layers, which transformers changes for some models."""
    return found[0] if (found := _FROM_THE_STACK.search(name)) else name


def _add_bias(bias: Tensor, module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output + bias
