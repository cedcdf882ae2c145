"""Carries the wish to quantise a float checkpoint to the workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.sglang import checkpoints
from dlpatch.engines.sglang.pack import pack


@pack.wrap(
    "sglang.srt.configs.model_config:ModelConfig.from_server_args",
    reason="`--quantization` is hidden from the workers, where SGLang would choose its own kernels by it.",
    remove_when="SGLang asks the platform for a checkpoint's format.",
)
def quantise_at_load(original: Callable[..., Any], server_args: Any, *args: Any, **kwargs: Any) -> Any:
    config = original(server_args, *args, **kwargs)
    if server_args.quantization and not (config.is_draft_model or checkpoints.description_of(config)):
        checkpoints.note_description(config, checkpoints.describe_at_load(server_args.quantization))
    return config
