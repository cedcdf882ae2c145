"""Loads a checkpoint that leaves out the keys and values of layers which read another layer's cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.sglang.pack import pack


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    order=2,
    reason="Such a layer has weights for keys and values that it never uses, and that transformers omits.",
    remove_when="SGLang builds only the query's projection for a layer that shares a cache.",
)
def unused_keys_and_values(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    sharers = [module for module in model.modules() if vars(module).get("is_kv_shared_layer")]
    load_weights = model.load_weights

    def load(*args: Any, **kwargs: Any) -> Any:
        for attention in sharers:
            attention.qkv_proj.weight.data[attention.q_size :].zero_()
            attention.k_norm.weight.data.zero_()
        return load_weights(*args, **kwargs)

    if sharers:
        model.load_weights = load
    return model
