"""Mends the drafters of the hybrid models."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import EAGLE, pack

if TYPE_CHECKING:
    from vllm.config.vllm import VllmConfig


_WRONG_DTYPE: dict[str, Any] = {
    "feature": EAGLE,
    "reason": "Its first projection gets the checkpoint's dtype, whatever the model runs in.",
    "remove_when": "It gets the model's dtype.",
}


@pack.wrap("vllm.models.nemotron_h.common.mtp:NemotronHMTP.__init__", versions=">=0.36", **_WRONG_DTYPE)
@pack.wrap(
    "vllm.model_executor.models.nemotron_h_mtp:NemotronHMTP.__init__", versions=">=0.35,<0.36", **_WRONG_DTYPE
)
def nemotron_drafter_dtype(
    original: Callable[..., None], self: Any, *, vllm_config: VllmConfig, **kwargs: Any
) -> None:
    drafter = vllm_config.speculative_config.draft_model_config
    drafter.hf_config.get_text_config().dtype = vllm_config.model_config.dtype
    original(self, vllm_config=vllm_config, **kwargs)
