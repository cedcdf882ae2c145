"""Says which fields of a request to vLLM's server would have no effect. It does not import vLLM."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.shared.requests.fields import is_set, unfit_value, unknown_field
from dlpatch.engines.vllm.support import SUPPORT

__all__ = ["body_refusal", "connector_refusal", "params_refusal", "processor_refusal"]

# By field: the row of the support table whose feature alone reads it.
_FEATURES = {
    "watermarking": "watermarking",
    "routed_experts_prompt_start": "routed_experts",
    "ec_transfer_params": "encoder_disaggregation",
    "return_prompt_features": "encoder_disaggregation",
    "encode_media_fragment": "encoder_disaggregation",
}
# vLLM's router adds these to every request.
_FROM_THE_ROUTER = {
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
}
# What beam search does not read, each with the values that ask for nothing.
_NOT_IN_BEAM_SEARCH: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["bad_words", "stop", "stop_token_ids", "logit_bias", "structured_outputs"], ()),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "min_tokens", "prompt_logprobs"], ()),
    "repetition_detection": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "top_k": (-1,),
    "top_p": (1,),
    **({"allowed_token_ids": ()} if is_installed("vllm", "<0.33") else {}),
}


def body_refusal(body: Mapping[str, Any], known: Collection[str], renders: bool) -> str | None:
    """Returns why the body of a request is refused, or None. With `renders`, the route does not generate."""
    known = [*known, *(name for name, default in _FROM_THE_ROUTER.items() if body.get(name) is default)]
    if message := unknown_field(body, known, "vLLM") or unfit_value(body) or _unfit_object(body, ""):
        return message
    if renders:
        return None
    for field in filter(body.get, ("return_token_offsets", "return_assistant_tokens_mask")):
        return f"Only the `/render` routes of vLLM read `{field}`. Leave it out."
    return _feature_refusal(body, "") or _beam_refusal(body)


def params_refusal(params: Mapping[str, Any], known: Collection[str]) -> str | None:
    """Returns why the `sampling_params` of a request to the native route are refused, or None."""
    prefix = "sampling_params."
    unfit = unknown_field(params, known, "vLLM", prefix) or unfit_value(params, prefix)
    return unfit or _unfit_object(params, prefix) or _feature_refusal(params, prefix)


def processor_refusal(body: Mapping[str, Any]) -> str | None:
    """Returns why a request is refused by a server that has no custom logits processors, or None."""
    params = body.get("sampling_params")
    inner = params.get("extra_args") if isinstance(params, dict) else None
    for field, value in (("vllm_xargs", body.get("vllm_xargs")), ("sampling_params.extra_args", inner)):
        if is_set(value):
            return f"Only custom logits processors read `{field}`, and this server has none. Leave it out."
    return None


def connector_refusal(body: Mapping[str, Any]) -> str | None:
    """Returns why a request is refused by a server that has no KV connector, or None."""
    transfer = body.get("kv_transfer_params")
    # The front end itself reads a chat's prompt from there.
    is_prompt = "messages" in body and isinstance(transfer, dict) and transfer.keys() == {"prompt_token_ids"}
    if is_set(transfer) and not is_prompt:
        return "This server has no `kv_transfer_config` for disaggregation. Leave out `kv_transfer_params`."
    return None


def _unfit_object(body: Mapping[str, Any], prefix: str) -> str | None:
    # A validator reads this field before its type is checked.
    if not isinstance(body.get("structured_outputs") or {}, dict):
        return f"`{prefix}structured_outputs` must be an object."
    detection = body.get("repetition_detection")
    return unfit_value(detection, f"{prefix}repetition_detection.") if isinstance(detection, dict) else None


def _feature_refusal(body: Mapping[str, Any], prefix: str) -> str | None:
    for field, key in _FEATURES.items():
        if is_set(body.get(field)) and (message := SUPPORT.refusal(key)):
            return f"{message} Leave `{prefix}{field}` out of the request."
    return None


def _beam_refusal(body: Mapping[str, Any]) -> str | None:
    if not body.get("use_beam_search"):
        if body.get("length_penalty") not in (None, 1):
            return "vLLM reads `length_penalty` only in beam search. Leave it out, or set `use_beam_search`."
        return None
    for field in ("max_tokens", "max_completion_tokens", "n"):
        if isinstance(body.get(field), int) and body[field] < 1:
            return f"`{field}` must be at least 1."
    for field, neutral in _NOT_IN_BEAM_SEARCH.items():
        if is_set(body.get(field)) and body[field] not in neutral:
            return f"vLLM's beam search would ignore `{field}`. Leave out one of it and `use_beam_search`."
    return None
