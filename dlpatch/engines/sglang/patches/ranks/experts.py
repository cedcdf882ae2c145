"""Patches that put the ops `dispatch` and `combine` in the place of DeepEP."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.ranks.settings import RELEASES, exchanges_tokens
from dlpatch.engines.sglang.support import SUPPORT

if TYPE_CHECKING:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

_MOE = "sglang.srt.layers.moe"
_OWN_DISPATCHER = "A platform can register a dispatcher of tokens."
_NEEDS_COUNTS = "`dispatch` needs every rank's number of tokens, and SGLang may keep only this rank's."


@pack.wrap(
    f"{_MOE}.fused_moe_triton.layer:create_moe_dispatcher",
    reason="DeepEP is a library for NVIDIA's devices.",
    remove_when=_OWN_DISPATCHER,
)
def exchange_dispatcher(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not exchanges_tokens():
        return original(*args, **kwargs)
    from dlpatch.engines.sglang.ranks.dispatcher import ExchangeDispatcher

    return ExchangeDispatcher()


@pack.wrap(
    f"{_MOE}.ep_moe.layer:get_moe_impl_class",
    reason="With DeepEP, SGLang takes a layer of experts that runs only on its own kernels.",
    remove_when=_OWN_DISPATCHER,
)
def plain_experts_class(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    return FusedMoE if exchanges_tokens() else original(*args, **kwargs)


@pack.wrap(
    f"{_MOE}.fused_moe_triton.layer:FusedMoE.weight_loader_fused",
    versions=RELEASES,
    reason="Where a checkpoint has all experts in one tensor, as gpt-oss has, SGLang loads it whole on each "
    "rank.",
    remove_when="This loader takes only the rank's own experts.",
)
def load_own_stacked_experts(
    original: Callable[..., None], self: FusedMoE, param: Any, loaded_weight: Any, *args: Any, **kwargs: Any
) -> None:
    from sglang.srt.runtime_context import get_exec

    if get_exec().moe.ep_dispatch_algorithm and self.uses_expert_location:
        SUPPORT.refuse(
            "placing experts that the checkpoint stacks in one tensor",
            "SGLang loads them in their order. Leave out `--enable-eplb` and `--init-expert-location`.",
        )
    if (own := self.num_local_experts) < self.num_experts == loaded_weight.shape[0]:
        loaded_weight = loaded_weight.narrow(0, self.moe_ep_rank * own, own)
    original(self, param, loaded_weight, *args, **kwargs)


def _keeps_counts(original: Callable[..., bool], **kwargs: Any) -> bool:
    from sglang.srt.runtime_context import get_parallel

    return original(**kwargs) or get_parallel().attn_dp_size > 1


@pack.wrap(
    "sglang.srt.layers.dp_attention:require_mlp_tp_gather",
    versions=">=1",
    reason=_NEEDS_COUNTS,
    remove_when=_OWN_DISPATCHER,
)
def keep_token_counts(original: Callable[..., bool], **kwargs: Any) -> bool:
    return _keeps_counts(original, **kwargs)


@pack.wrap(
    "sglang.srt.utils.common:require_mlp_tp_gather",
    versions=">=0.5.23,<1",
    reason=_NEEDS_COUNTS,
    remove_when="Releases before 1.0 leave the support window.",
)
def keep_early_token_counts(original: Callable[..., bool], **kwargs: Any) -> bool:
    return _keeps_counts(original, **kwargs)
