"""Which models an engine may build, and overrides of them in its registry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.shared.support import Support

__all__ = ["is_prefix_model", "refuse_missing_ops", "undo_for"]

# By the op that dlpatch lacks: the fields of a config that ask for it, and the words in `layer_types`.
_MISSING_OPS = {
    "sparse attention": (("index_topk", "indexer_budget"), ("indexed", "sparse")),
    "recurrent layers": ((), ("linear_attention", "mamba", "conv", "hybrid")),
    "attention with sinks": (("add_swa_attention_sink_bias", "add_full_attention_sink_bias"), ()),
    "attention over the cache of another layer": (("num_kv_shared_layers",), ()),
}


def is_prefix_model(text_config: Any) -> bool:
    """Tells whether the tokens of a prompt also attend to those after them."""
    return bool(getattr(text_config, "prefix_lm", False))


def refuse_missing_ops(support: Support, config: Any) -> None:
    """Raises `UnsupportedError` if transformers' config of a model asks for an op that dlpatch lacks.

    The binder would refuse such a model too, but its code often needs CUDA before it has been built.
    """
    text = config.get_text_config()
    kinds = " ".join(map(str, getattr(text, "layer_types", None) or ()))
    for op, (fields, words) in _MISSING_OPS.items():
        if any(getattr(text, field, None) for field in fields) or any(word in kinds for word in words):
            support.refuse_op(op)
    if text.model_type == "gpt_oss":
        support.refuse_op("attention with sinks")


def undo_for(models: dict[str, Any], architecture: str) -> Callable[[], None]:
    """Returns a function that gives the architecture its present entry back. Call it before registering."""
    # Not `models.get`, because a subclass may import the class when it is looked up.
    previous = dict.get(models, architecture)

    def undo() -> None:
        models.pop(architecture, None)
        if previous is not None:
            models[architecture] = previous

    return undo
