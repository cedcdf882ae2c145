"""Patches that open SGLang's plain-torch watermarks to every device, and keep them from waiting for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.conditions import WITH_STREAMS
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from torch import Tensor

_PACKAGE = "sglang.srt.sampling.watermarking"
_FROM_1_0, _BEFORE_1_0 = ">=1", ">=0.5.22,<1"
_WHY_WAITS = "It picks rows by a mask, which waits for the device in every step."
_NO_WAITS = "SGLang's plain-torch watermarks never wait for the device."
_WATERMARKS = pack.feature("watermarking")


class _OnCuda:
    """The options as SGLang's check reads them, but for the device."""

    device = "cuda"

    def __init__(self, options: Any) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._options, name)


@pack.wrap(
    "sglang.srt.arg_groups.validation_hook:check_watermark_server_args",
    versions=">=0.5.22",
    reason="SGLang demands CUDA, although it has each watermark in plain torch too.",
    remove_when="SGLang allows watermarks on any device.",
)
def watermark_anywhere(original: Callable[..., None], server_args: Any) -> None:
    from sglang.srt.arg_groups import validation_hook

    if server_args.enable_watermark and server_args.speculative_algorithm:
        SUPPORT.refuse("watermarks with speculation", "Leave out one of the two.")
    view = validation_hook.resolving_view
    with overridden(validation_hook, "resolving_view", lambda args: _OnCuda(view(args))):
        original(server_args)


@pack.wrap(
    f"{_PACKAGE}.synthid.adapter:check_server_args",
    versions=_FROM_1_0,
    feature=_WATERMARKS,
    reason="SGLang demands an NVIDIA GPU, although it has SynthID in plain torch too.",
    remove_when="SGLang allows watermarks on any device.",
)
def synthid_anywhere(original: Callable[..., None], cfg: Any) -> None:
    from sglang.srt.sampling.watermarking.synthid import adapter

    with overridden(adapter, "is_cuda", lambda: True):
        original(cfg)


_SCOPE: dict[str, Any] = {
    "requires": WITH_STREAMS,
    "feature": _WATERMARKS,
    "reason": _WHY_WAITS,
    "remove_when": _NO_WAITS,
}
for _name in ("_truncate_probabilities", "select_watermark_tokens_torch"):
    pack.uses(f"{_PACKAGE}.gumbel.algorithm:{_name}", versions=_FROM_1_0, feature=_WATERMARKS)
    pack.uses(f"{_PACKAGE}.core:{_name}", versions=_BEFORE_1_0, feature=_WATERMARKS)


@pack.wrap(f"{_PACKAGE}.gumbel.algorithm:force_watermark_tokens", versions=_FROM_1_0, **_SCOPE)
@pack.wrap(f"{_PACKAGE}.core:force_watermark_tokens", versions=_BEFORE_1_0, **_SCOPE)
def force_without_waiting(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    import torch

    # SGLang's own callers name every argument.
    if args or kwargs["logits"].is_cuda:
        return original(*args, **kwargs)
    module, logits = sys.modules[original.__module__], kwargs["logits"]
    filters = (kwargs[name] for name in ("temperatures", "top_ks", "top_ps", "min_ps"))
    keys = (kwargs[name] for name in ("context_hashes", "keys", "keys_b", "mixing_thresholds"))
    probabilities = module._truncate_probabilities(logits, *filters)
    forced: Tensor = kwargs["eligible"] & (probabilities.amax(-1) <= kwargs["max_probability"])
    tokens = module.select_watermark_tokens_torch(probabilities.float(), *keys)
    only_that = torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)
    logits.copy_(torch.where(forced[:, None], only_that, logits))
    return forced


@pack.replace(f"{_PACKAGE}.gumbel.state:WatermarkState._record_contexts", versions=_FROM_1_0, **_SCOPE)
@pack.replace(f"{_PACKAGE}.core:WatermarkState._record_contexts", versions=_BEFORE_1_0, **_SCOPE)
def record_without_waiting(
    self: Any, req_pool_indices: Tensor, context_hashes: Tensor, selected: Tensor
) -> None:
    rows, history = req_pool_indices.long(), self.watermarked_context_hashes
    counts, capacity = self.num_watermarked_contexts[rows], history.shape[1]
    is_added, places = selected & (counts < capacity), counts.clamp(max=capacity - 1).long()
    history[rows, places] = context_hashes.int().where(is_added, history[rows, places])
    self.num_watermarked_contexts[rows] = counts + is_added.int()


@pack.wrap(f"{_PACKAGE}.synthid.state:SynthIDStatePool.commit", versions=_FROM_1_0, **_SCOPE)
def commit_without_waiting(
    original: Callable[..., None], self: Any, slots: Tensor, token_ids: Tensor, lengths: Tensor | None = None
) -> None:
    import torch
    from sglang.srt.sampling.watermarking.synthid.algorithm import hash_contexts

    if self.use_triton or token_ids.ndim > 1 or lengths is not None:
        return original(self, slots, token_ids, lengths)
    context, cursors, calls = self.context[slots], self.history_cursor[slots], self.num_calls[slots]
    is_added, history = self._eligible(calls), self.context_history
    hashes = hash_contexts(context, self.config.hash_iv)
    history[slots, cursors] = hashes.where(is_added, history[slots, cursors])
    self.history_cursor[slots] = (cursors + is_added.long()) % history.shape[1]
    self.context[slots] = torch.cat((context[:, 1:], token_ids.long()[:, None]), 1)
    self.num_calls[slots] = calls + 1
    return None


@pack.wrap(
    "sglang.srt.layers.sampler:top_k_top_p_min_p_filter_sorted_probs_torch", versions=_FROM_1_0, **_SCOPE
)
def filter_without_waiting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.runner.sampling import SamplingWithoutWaits

    with SamplingWithoutWaits():
        return original(*args, **kwargs)
