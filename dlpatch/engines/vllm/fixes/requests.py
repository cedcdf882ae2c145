"""Refuses requests that vLLM would accept and then fail on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.vllm.pack import pack


@pack.wrap(
    "vllm.v1.engine.input_processor:InputProcessor._validate_model_input",
    versions="<0.33",
    reason="A negative token id ends the engine in the embedding's lookup. vLLM checks for one only from "
    "0.28 on, and up to 0.32 only if it has a tokenizer.",
    remove_when="Releases before 0.33 leave the support window.",
)
def refuse_negative_token_ids(
    original: Callable[..., None], self: Any, prompt_input: Any, *args: Any, **kwargs: Any
) -> None:
    from vllm.exceptions import VLLMValidationError

    if (lowest := min(prompt_input.get("prompt_token_ids") or (), default=0)) < 0:
        raise VLLMValidationError(f"Token id {lowest} is out of vocabulary.")
    original(self, prompt_input, *args, **kwargs)
