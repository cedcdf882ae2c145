"""Patches that accept drafts with the sampling ops, and fail only the request that has no token."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.speculation.settings import RELEASES, SPECULATION
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.utils import GenerationBatchResult
    from torch import Tensor

_WORKERS = "sglang.srt.speculative"
_FOR_DRAFTS: dict[str, Any] = {"versions": RELEASES, "feature": SPECULATION}
_ABORTS = "SGLang aborts a request whose row of the logits has no distribution."
_WHY_MARKS = "A request without a distribution would be given token 0 for ever."

for _name in ("_verify_uses_greedy", "verify_tree_greedy_func"):
    pack.uses(f"{_WORKERS}.eagle_utils:{_name}", **_FOR_DRAFTS)


@pack.wrap(
    f"{_WORKERS}.eagle_utils:_tree_accept",
    versions=">=1",
    feature=SPECULATION,
    reason="SGLang accepts drafts with CUDA kernels.",
    remove_when="SGLang accepts drafts in plain torch on an out-of-tree platform.",
)
def accept_by_drawing(original: Callable[..., Any], **given: Any) -> Any:
    from dlpatch.engines.sglang.speculation.accepting import of_trees

    with of_trees(active.context(), given["batch"], given["verify_input"], given["next_token_logits"]):
        return original(**given)


@pack.wrap(
    f"{_WORKERS}.eagle_utils:eagle_sample",
    versions=f"{RELEASES},<1",
    feature=SPECULATION,
    reason="SGLang accepts drafts with CUDA kernels. Its penalties and `min_new_tokens` do not count drafts.",
    remove_when="Releases before 1.0 leave the support window.",
)
def accept_without_penalised(
    original: Callable[..., Any], verify_input: Any, batch: Any, logits_output: Any, *args: Any, **kwargs: Any
) -> Any:
    from dlpatch.engines.sglang.speculation.accepting import of_trees

    with of_trees(active.context(), batch, verify_input, logits_output.next_token_logits):
        return original(verify_input, batch, logits_output, *args, **kwargs)


@pack.replace(
    "sglang.srt.sampling.sampling_params_pool:_any_row_with_seed",
    versions=">=1",
    feature=SPECULATION,
    reason="With speculation, SGLang ignores each request's seed, for which its own graphs have no room.",
    remove_when="SGLang keeps seeds with speculation.",
)
def seeds_beside_drafts(has_seed: Any, top_ks: Any) -> bool:
    return bool((has_seed & (top_ks > 1)).any())


@pack.wrap(
    f"{_WORKERS}.eagle_worker_v2:EAGLEWorkerV2.forward_batch_generation",
    reason=_WHY_MARKS,
    remove_when=_ABORTS,
    **_FOR_DRAFTS,
)
@pack.wrap(
    f"{_WORKERS}.ngram_worker:NGRAMWorker.forward_batch_generation",
    reason=_WHY_MARKS,
    remove_when=_ABORTS,
    **_FOR_DRAFTS,
)
def mark_failed_drafts(
    original: Callable[..., GenerationBatchResult], self: Any, batch: ScheduleBatch, *args: Any, **kwargs: Any
) -> GenerationBatchResult:
    from dlpatch.engines.sglang.speculation.accepting import mark_failures

    result = original(self, batch, *args, **kwargs)
    mark_failures(batch, result)
    if batch.spec_algorithm.is_ngram():
        # A prefill's mark must not become the root of the next tree.
        result.next_draft_input.accept_tokens = result.next_draft_input.accept_tokens.clamp(min=0)
    return result


@pack.wrap(
    f"{_WORKERS}.eagle_worker_v2:EagleDraftWorker._draft_extend_for_prefill",
    reason="The drafter would look up the mark of a failed row as a token, and end the server.",
    remove_when=_ABORTS,
    **_FOR_DRAFTS,
)
def draft_from_real_tokens(
    original: Callable[..., Any],
    self: Any,
    batch: ScheduleBatch,
    target_hidden_states: Tensor,
    next_token_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return original(self, batch, target_hidden_states, next_token_ids.clamp(min=0), *args, **kwargs)
