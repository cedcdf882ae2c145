"""Patches that make a request's seed, and nothing else, decide its tokens."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from typing import Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared import active

_BATCH_INFO = "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo"
_BEFORE_1_0 = "Releases before 1.0 leave the support window."


@pack.wrap(
    "sglang.srt.layers.sampler:top_k_top_p_min_p_sampling_from_probs_torch",
    reason="It draws from the sorted tokens, and a batch without top-k or top-p from the unsorted ones. "
    "So the tokens of a seed would depend on the other requests in the batch.",
    remove_when="Both of SGLang's plain-torch samplers draw in the order of the vocabulary.",
)
def draw_seeded_by_token(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner import sampling

    *filters, seeds, positions = args
    if seeds is None:
        return original(*args, **kwargs)
    _, probabilities, token_ids, _ = original(*filters, None, positions, return_filtered_probs=True)
    tokens, weights = sampling.draw_seeded_from_sorted(
        active.context(), probabilities, token_ids, seeds, positions
    )
    return (tokens, probabilities, token_ids, weights) if kwargs.get("return_filtered_probs") else tokens


@pack.wrap(
    f"{_BATCH_INFO}.from_schedule_batch",
    versions="<1",
    reason="These releases ignore a request's seed outside deterministic inference, which needs Triton.",
    remove_when=_BEFORE_1_0,
)
def honour_seeds(original: Callable[..., Any], cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner import sampling

    info = original(cls, batch, *args, **kwargs)
    seeds = [request.sampling_params.sampling_seed for request in batch.reqs]
    if any(seed is not None for seed in seeds):
        info.sampling_seed = sampling.seed_tensor(seeds, info.device)
    return info


@pack.wrap(
    f"{_BATCH_INFO}.merge_batch",
    versions="<1",
    reason="With honour_seeds, a batch that has seeds may be merged with one that has none.",
    remove_when=_BEFORE_1_0,
)
def merge_seeds(original: Callable[..., None], self: Any, other: Any) -> None:
    from dlpatch.engines.sglang.runner import sampling

    if (self.sampling_seed is None) != (other.sampling_seed is None):
        unseeded = self if self.sampling_seed is None else other
        unseeded.sampling_seed = sampling.seed_tensor([None] * len(unseeded), unseeded.device)
    original(self, other)


@pack.wrap(
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._send_one_request",
    versions="<1",
    reason="The n samples of a request share its seed, and would all be the same.",
    remove_when=_BEFORE_1_0,
)
async def seed_each_sample(original: Callable[..., Any], self: Any, tokenized_obj: Any) -> Any:
    shared = tokenized_obj.sampling_params
    # The samples share one object and are sent one by one. A request for no tokens first caches the prompt.
    if shared.n > 1 and shared.sampling_seed is not None and shared.max_new_tokens != 0:
        tokenized_obj.sampling_params = copy.copy(shared)
        shared.sampling_seed = random.Random(shared.sampling_seed).getrandbits(63)
    return await original(self, tokenized_obj)
