"""Gives the pool for windows to the models that SGLang would leave without it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang import compat
from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_ALL_MODELS = "SGLang keeps only the window of every layer that has one."


@pack.wrap(
    "sglang.srt.arg_groups.model_hook:handle_model_specific_adjustments",
    versions=compat.RECURRENT_RELEASES,
    reason="SGLang switches the pool for windows off for the models whose layers its own pool cannot map.",
    remove_when=_ALL_MODELS,
)
def keep_window_pool(original: Callable[[Any], None], server_args: Any) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    original(server_args)
    declare_resolution(
        server_args, "dlpatch", disable_hybrid_swa_memory=server_args.disable_hybrid_swa_memory
    )


@pack.wrap(
    "sglang.srt.configs.model_config:ModelConfig._derive_hybrid_model",
    versions=compat.RECURRENT_RELEASES,
    reason="SGLang keeps all tokens of a model in which every layer has a window, such as Mistral.",
    remove_when=_ALL_MODELS,
)
def windows_in_every_layer(original: Callable[[Any], None], self: ModelConfig) -> None:
    original(self)
    text = self.hf_text_config
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention"])
    # Some checkpoints carry the key for an architecture that has no window.
    has_window = "sliding_window" in inspect.signature(type(text)).parameters and text.sliding_window
    if self.is_hybrid_swa or self.disable_hybrid_swa_memory or kinds != {"sliding_attention"}:
        return
    if has_window and getattr(text, "use_sliding_window", True) and text.sliding_window < self.context_len:
        self.is_hybrid_swa = True
        self.swa_attention_layer_ids, self.full_attention_layer_ids = list(range(text.num_hidden_layers)), []
