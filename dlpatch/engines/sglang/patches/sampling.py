"""Seeds, penalties and grammars without Triton, sgl_kernel or a compiler."""

from __future__ import annotations

import copy
import inspect
import random
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import Original, pack

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLER = "sglang.srt.layers.sampler"
_BATCH_INFO = "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo"
_GRAMMARS = "sglang.srt.constrained.xgrammar_backend"
_WHY_UNCOMPILED = "It is compiled on first use, which stalls every running request."
_WHY_BITMASK = "SGLang applies the mask with Triton or sgl_kernel_npu, and refuses other devices."


@pack.replace(
    f"{_SAMPLER}:multinomial_with_seed",
    reason="It hashes with Triton or sgl_kernel, and computes in float64, which not every device has.",
)
def draw_seeded(logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    from dlpatch.engines.sglang.runner import sampling

    return sampling.draw_seeded(logprobs, seed, positions)


@pack.wrap(
    f"{_SAMPLER}:top_k_top_p_min_p_sampling_from_probs_torch",
    reason="Its seeded draw goes by rank, so a seed's tokens would depend on what shares the batch.",
)
def draw_seeded_by_token(original: Original, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner import sampling

    *filters, seeds, positions = args
    if seeds is None:
        return original(*args, **kwargs)
    _, kept, token_ids, _ = original(*filters, None, positions, return_filtered_probs=True)
    tokens, weights = sampling.redraw_seeded(kept, token_ids, seeds, positions)
    return (tokens, kept, token_ids, weights) if kwargs.get("return_filtered_probs") else tokens


@pack.wrap(
    f"{_BATCH_INFO}.from_schedule_batch",
    versions="<1",
    reason="These releases ignore a request's seed outside deterministic inference, which needs Triton.",
)
def honour_seeds(original: Original, cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner import sampling

    info = original(cls, batch, *args, **kwargs)
    wanted = [request.sampling_params.sampling_seed for request in batch.reqs]
    if any(seed is not None for seed in wanted):
        info.sampling_seed = sampling.seeds_for(wanted, info.device)
    return info


@pack.wrap(
    f"{_BATCH_INFO}.merge_batch", versions="<1", reason="A batch with seeds may now meet one without any."
)
def merge_seeds(original: Original, self: Any, other: Any) -> None:
    from dlpatch.engines.sglang.runner import sampling

    if (self.sampling_seed is None) != (other.sampling_seed is None):
        unseeded = self if self.sampling_seed is None else other
        unseeded.sampling_seed = sampling.seeds_for([None] * len(unseeded), unseeded.device)
    original(self, other)


@pack.wrap(
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._send_one_request",
    versions="<1",
    reason="The n samples of a request share its seed, and would all be the same.",
)
async def seed_each_sample(original: Original, self: Any, tokenized_obj: Any) -> Any:
    shared = tokenized_obj.sampling_params
    # The samples are sent in turn with one object, after a request for no tokens that caches the prompt.
    if shared.n > 1 and shared.sampling_seed is not None and shared.max_new_tokens != 0:
        tokenized_obj.sampling_params = copy.copy(shared)
        shared.sampling_seed = random.Random(shared.sampling_seed).getrandbits(63)
    return await original(self, tokenized_obj)


@pack.build("sglang.srt.sampling.penalties:apply_scaling_penalties", versions=">=1", reason=_WHY_UNCOMPILED)
@pack.build(
    "sglang.srt.sampling.penaltylib.repetition_penalty:apply_scaling_penalties",
    versions="<1",
    reason=_WHY_UNCOMPILED,
)
def uncompiled_repetition_penalty(original: Original) -> Any:
    return inspect.unwrap(original)


@pack.replace(f"{_GRAMMARS}:XGrammarGrammar.apply_vocab_mask", reason=_WHY_BITMASK)
def mask_by_grammar(self: Any, logits: Tensor, vocab_mask: Tensor) -> None:
    mask_by_backend(logits, vocab_mask)


@pack.replace(f"{_GRAMMARS}:XGrammarGrammarBackend.apply_vocab_mask", reason=_WHY_BITMASK)
def mask_by_backend(logits: Tensor, vocab_mask: Tensor) -> None:
    from dlpatch.engines.sglang.runner import sampling

    sampling.apply_bitmask(logits, vocab_mask)
