"""Which models an engine may build, and overrides of them in its registry."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from dlpatch.engines.shared.support import Support

__all__ = [
    "LAYER_KINDS",
    "configured_window",
    "is_prefix_model",
    "layer_kinds",
    "naming_missing_fields",
    "undo_for",
]

#: Rows of every engine's support table.
LAYER_KINDS = {
    "sparse_attention": "Sparse attention",
    "recurrent_state": "Linear attention, convolutions and state-space layers",
    "attention_sinks": "Attention sinks",
    "shared_cache": "Layers that share a cache",
}
# By row: the fields of a config that ask for it, and the words in `layer_types`.
_SIGNS = {
    "sparse_attention": (("index_topk", "indexer_budget"), ("indexed", "sparse")),
    "recurrent_state": ((), ("linear_attention", "mamba", "conv", "hybrid")),
    "attention_sinks": (("add_swa_attention_sink_bias", "add_full_attention_sink_bias"), ()),
    "shared_cache": (("num_kv_shared_layers",), ()),
}


@contextmanager
def naming_missing_fields(support: Support) -> Iterator[None]:
    """Turns the failure of a model that reads a field which its config lacks into a refusal."""
    from transformers import PretrainedConfig

    try:
        yield
    except AttributeError as error:
        if not isinstance(error.obj, PretrainedConfig):
            raise
        support.refuse(
            f"a {type(error.obj).__name__} without the field `{error.name}`",
            "The engine's model reads it on any device. Use the checkpoint as its publisher released it.",
        )


def configured_window(text_config: Any, layer: int | None, otherwise: int | None) -> int | None:
    """Returns a layer's sliding window by `layer_types`, or `otherwise` if those name no such layer."""
    kinds = getattr(text_config, "layer_types", None) or ()
    window = getattr(text_config, "sliding_window", None) if "sliding_attention" in kinds else None
    if not isinstance(window, int) or layer is None or layer >= len(kinds):
        return otherwise
    return window if kinds[layer] == "sliding_attention" else None


def is_prefix_model(text_config: Any) -> bool:
    """Tells whether the tokens of a prompt also attend to those after them."""
    return bool(getattr(text_config, "prefix_lm", False))


def layer_kinds(config: Any) -> Iterator[str]:
    """Yields the keys of `LAYER_KINDS` that transformers' config of a model asks for."""
    text = config.get_text_config()
    if isinstance(text, dict):  # an engine's own config class may leave it so
        text = SimpleNamespace(**text)
    kinds = " ".join(map(str, getattr(text, "layer_types", None) or ()))
    for key, (fields, words) in _SIGNS.items():
        if any(getattr(text, field, None) for field in fields) or any(word in kinds for word in words):
            yield key
    if config.model_type == "gpt_oss":
        yield "attention_sinks"


def undo_for(models: dict[str, Any], architecture: str) -> Callable[[], None]:
    """Returns a function that gives the architecture its present entry back. Call it before registering."""
    # Not `models.get`, because a subclass may import the class when it is looked up.
    previous = dict.get(models, architecture)

    def undo() -> None:
        models.pop(architecture, None)
        if previous is not None:
            models[architecture] = previous

    return undo
