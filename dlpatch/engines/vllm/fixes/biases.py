"""Serves requests with more allowed, biased or stop tokens than the runner's tables hold."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import OWN_RUNNER, pack

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

__all__ = ["MAX_STOP_TOKENS"]

_MODULE = "vllm.v1.worker.gpu.sample.logit_bias"
_REASON = "A request that lists more tokens than the table holds passes the front end, and ends the engine."
_REMOVE_WHEN = "vLLM's front end knows the limits of its runner."
#: The most stop tokens of a request with `min_tokens`. The table keeps room for the model's own.
MAX_STOP_TOKENS = 1000


@pack.build(
    f"{_MODULE}:MAX_NUM_STOP_TOKEN_IDS", versions=OWN_RUNNER, reason=_REASON, remove_when=_REMOVE_WHEN
)
def room_for_stop_tokens(original: int) -> int:
    return max(original, 1024)


@pack.wrap(
    f"{_MODULE}:LogitBiasState.add_request", versions=OWN_RUNNER, reason=_REASON, remove_when=_REMOVE_WHEN
)
def keep_long_biases(
    original: Callable[..., bool], self: LogitBiasState, req_idx: int, sampling_params: SamplingParams
) -> bool:
    long_biases = vars(self).setdefault("dlpatch_long_biases", {})
    long_biases.pop(req_idx, None)
    allowed, biases = sampling_params.allowed_token_ids or [], sampling_params.logit_bias or {}
    if len(allowed) <= self.allowed_token_ids.gpu.shape[1] and len(biases) <= self.logit_bias.gpu.shape[1]:
        return original(self, req_idx, sampling_params)
    import torch

    from dlpatch.kernels.transfer import upload

    # One number for each token up to the last that is named, and one more for all after it.
    row = torch.full((max([*allowed, *biases]) + 2,), float("-inf") if allowed else 0.0)
    row[allowed] = 0
    row[list(biases)] += torch.tensor(list(biases.values()))
    long_biases[req_idx] = upload(row, self.logit_bias.device)
    others = copy.copy(sampling_params)
    others.allowed_token_ids = others.logit_bias = None
    original(self, req_idx, others)
    return True


@pack.wrap(f"{_MODULE}:LogitBiasState.apply", versions=OWN_RUNNER, reason=_REASON, remove_when=_REMOVE_WHEN)
def apply_long_biases(
    original: Callable[..., Tensor], self: LogitBiasState, logits: Tensor, ctx: LogitsContext
) -> Any:
    for state, row in vars(self).get("dlpatch_long_biases", {}).items():
        if state in ctx.idx_mapping_np:
            biases = row.expand(len(logits), -1).masked_fill((ctx.expanded_idx_mapping != state)[:, None], 0)
            logits[:, : len(row) - 1] += biases[:, :-1]
            logits[:, len(row) - 1 :] += biases[:, -1:]
    return original(self, logits, ctx)
