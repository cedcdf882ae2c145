"""Refuses a request whose sampling options the support table refuses."""

from __future__ import annotations

from typing import Any

from vllm.exceptions import VLLMValidationError

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.support import SUPPORT

__all__ = ["check_request"]

# The key of the refused row for each field of SamplingParams.
_REFUSED_FIELDS = {
    setting.removeprefix("sampling_params."): key
    for key, row in SUPPORT.refused().items()
    for setting in row.settings
    if setting.startswith("sampling_params.")
}


def check_request(params: Any) -> None:
    """Raises `VLLMValidationError`, which vLLM's server answers with status 400."""
    for field, key in _REFUSED_FIELDS.items():
        if compat.setting(params, field) is not None:
            raise VLLMValidationError(SUPPORT.refusal(key, f"Leave out `{field}`."), parameter=field)
    # The parameters of a pooling request have no `prompt_logprobs`.
    wants_logprobs = getattr(params, "prompt_logprobs", None) is not None
    reads_cache = wants_logprobs and not params.skip_reading_prefix_cache
    if reads_cache and (message := SUPPORT.refusal("cached_prompt_logprobs")):
        raise VLLMValidationError(message)
