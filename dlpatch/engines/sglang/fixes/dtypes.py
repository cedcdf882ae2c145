"""Builds every parameter in the dtype that the model runs in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

#: The attributes by which a layer remembers its dtype.
_DTYPES = ("params_dtype", "output_dtype")


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    order=2,
    reason="Some models make a parameter in bfloat16, or in the checkpoint's dtype, whatever `--dtype` says.",
    remove_when="Every model makes its parameters in the default dtype.",
)
def parameters_in_dtype(
    original: Callable[..., Any], model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    import torch

    with ExitStack() as stack:
        for config in (model_config.hf_config, model_config.hf_text_config):
            stack.enter_context(overridden(config, "dtype", model_config.dtype))
        model = original(model_config, *args, **kwargs)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dtype == torch.bfloat16 != model_config.dtype:
                parameter.data = parameter.data.to(model_config.dtype)
        vars(module).update(
            {name: model_config.dtype for name in _DTYPES if vars(module).get(name) is torch.bfloat16}
        )
    return model
