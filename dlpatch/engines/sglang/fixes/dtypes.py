"""Builds every parameter in the dtype that the model runs in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_ALWAYS_BFLOAT16 = (".sinks", ".indexer.weights_proj.weight")


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    order=2,
    reason="Some models make a parameter in bfloat16, or in the checkpoint's dtype, whatever `--dtype` says.",
    remove_when="Every model makes its parameters in the default dtype.",
)
def parameters_in_dtype(
    original: Callable[..., Any], model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for config in (model_config.hf_config, model_config.hf_text_config):
            stack.enter_context(overridden(config, "dtype", model_config.dtype))
        model = original(model_config, *args, **kwargs)
    for name, parameter in model.named_parameters():
        if name.endswith(_ALWAYS_BFLOAT16):
            parameter.data = parameter.data.to(model_config.dtype)
    return model
