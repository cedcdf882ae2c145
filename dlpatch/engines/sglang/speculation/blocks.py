"""DFlash, whose drafter guesses a whole block in one step, from the model's hidden states in its cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from torch import Tensor

from dlpatch.engines.sglang.speculation.backend import SpeculativeBackend
from dlpatch.engines.sglang.support import SUPPORT

if TYPE_CHECKING:
    from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

__all__ = ["keep_to_torch", "store_context"]


def keep_to_torch(worker: DFlashWorkerV2) -> None:
    """Makes a new worker take its paths without Triton, and refuses a drafter that has none."""
    model = worker.draft_model
    has_head = any(head is not None for head in (worker.selector, worker.lilicorr)) or worker._is_domino
    if has_head or any(hasattr(layer.self_attn, "write_context_kv") for layer in model.layers):
        SUPPORT.refuse(
            "a DFlash drafter with latent attention, a selector or a corrector",
            "SGLang runs those parts only on its own kernels. Choose a plain DFlash drafter.",
        )
    for layer in model.layers:
        layer.self_attn.use_table_qk_norm_rope = False
    # It would say that sampling becomes greedy, which is not so here.
    worker._warned_sampling_fallback = True
    # A draw needs whole rows of logits.
    if (processor := worker._target_logits_processor) is not None:
        processor.defer_verify_gather = False


def store_context(worker: DFlashWorkerV2, hidden_states: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Stores the keys and values of the model's tokens. Those of rejected drafts are written over later."""
    model, backend = worker.draft_model, cast(SpeculativeBackend, worker.draft_model_runner.attn_backend)
    with backend.storing(slots.int()):
        context, positions = model.project_target_hidden(hidden_states[: len(slots)]), positions.long()
        for layer in model.layers:
            attention = layer.self_attn
            key, value = attention.kv_proj_only(model.prepare_context_hidden_for_kv(layer, context))
            backend.store(
                attention.attn, attention.apply_k_rope(positions, attention.apply_k_norm(key)), value
            )
