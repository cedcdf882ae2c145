"""Refuses a request whose sampling options the support table refuses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.fixes.biases import MAX_STOP_TOKENS
from dlpatch.engines.vllm.lean import limits
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams

__all__ = ["check_request"]

# The key of the refused row for each field of SamplingParams.
_REFUSED_FIELDS = {
    setting.removeprefix("sampling_params."): key
    for key, row in SUPPORT.refused().items()
    for setting in row.settings
    if setting.startswith("sampling_params.")
}


def check_request(params: SamplingParams | PoolingParams) -> None:
    """Raises `VLLMValidationError`, which vLLM's server answers with status 400."""
    # vLLM loads the platform while it imports its config, which this module needs.
    from vllm.sampling_params import SamplingParams

    if not isinstance(params, SamplingParams):
        return
    for field, key in _REFUSED_FIELDS.items():
        if compat.setting(params, f"sampling_params.{field}") is not None:
            raise VLLMValidationError(SUPPORT.refusal(key, f"Leave out `{field}`."), parameter=field)
    if not compat.has_own_runner() and compat.PROMPT_LOGPROB_TOKENS.read(params) is not None:
        raise VLLMValidationError(limits.refusal("prompt_logprob_token_ids"))
    if compat.has_own_runner() and params.min_tokens and len(params.stop_token_ids or ()) > MAX_STOP_TOKENS:
        raise VLLMValidationError(
            f"With `min_tokens`, a request may have {MAX_STOP_TOKENS} stop tokens at most."
        )
    if compat.has_own_runner() and not -(2**63) <= (params.seed or 0) < 2**63:
        raise VLLMValidationError("`seed` must fit 64 bits, with its sign.", parameter="seed")
    reads_cache = params.prompt_logprobs is not None and not params.skip_reading_prefix_cache
    if reads_cache and (message := SUPPORT.refusal("cached_prompt_logprobs")):
        raise VLLMValidationError(message)
