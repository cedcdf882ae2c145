"""Leaves the recurrent states to `groups`, which never copies one, instead of to vLLM's Triton kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import CACHE_GROUPS, RECURRENT_STATE, pack

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

_STATE = "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
_COPIES: dict[str, Any] = {
    "versions": CACHE_GROUPS,
    "feature": RECURRENT_STATE,
    "reason": "It moves states between blocks, through tables of raw pointers that only Triton can follow.",
    "remove_when": "An attention backend can read a state from one block and write it to another.",
}


@pack.replace(f"{_STATE}.initialize_kv_cache", **_COPIES)
@pack.replace(f"{_STATE}.preprocess_state", **_COPIES)
@pack.replace(f"{_STATE}.postprocess_state", **_COPIES)
def no_state_copies(self: MambaHybridModelState, *args: Any, **kwargs: Any) -> None:
    return None


@pack.replace(
    f"{_STATE}.prepare_attn",
    versions=CACHE_GROUPS,
    feature=RECURRENT_STATE,
    reason="It adds the counts of accepted drafts and the indices of copied states, which no layer reads.",
    remove_when=_COPIES["remove_when"],
)
def plain_state_metadata(self: MambaHybridModelState, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    return DefaultModelState.prepare_attn(self, *args, **kwargs)
