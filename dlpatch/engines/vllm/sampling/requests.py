"""Refuses a request whose sampling options the support table refuses."""

from __future__ import annotations

from typing import Any

from vllm.exceptions import VLLMValidationError

from dlpatch.engines.vllm.support import SUPPORT

__all__ = ["check_request"]

# The key of the refused row for each field of SamplingParams.
_REFUSED_FIELDS = {
    setting.removeprefix("sampling_params."): key
    for key, row in SUPPORT.refused().items()
    for setting in row.settings
    if setting.startswith("sampling_params.")
}


def check_request(prompt: Any, params: Any) -> None:
    """Raises `VLLMValidationError`, which vLLM's server answers with status 400."""
    # Older releases check only the upper bound, and the lookup of a negative id would end the engine.
    if (lowest := min(prompt.get("prompt_token_ids") or (), default=0)) < 0:
        raise VLLMValidationError(f"Token id {lowest} is out of vocabulary")
    for field, key in _REFUSED_FIELDS.items():
        if getattr(params, field, None) is not None:
            raise VLLMValidationError(SUPPORT.refusal(key, f"Leave out `{field}`."), parameter=field)
    # The parameters of a pooling request have no `prompt_logprobs`.
    wants_logprobs = getattr(params, "prompt_logprobs", None) is not None
    reads_cache = not params.skip_reading_prefix_cache
    if wants_logprobs and reads_cache and (message := SUPPORT.refusal("cached_prompt_logprobs")):
        raise VLLMValidationError(message)
