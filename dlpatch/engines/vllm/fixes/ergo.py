"""Runs vLLM's Ergo, whose norms and experts exist only as CUDA and Triton kernels, in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.vllm.pack import pack
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config.vllm import VllmConfig
    from vllm.models.ergo.nvidia.attention import ErgoAttention
    from vllm.models.ergo.nvidia.moe import ErgoMoE

_ERGO = "vllm.models.ergo.nvidia"
_SHARED: dict[str, Any] = {
    "versions": ">=0.36",
    "feature": pack.feature("the model Ergo", entries=[f"{_ERGO}.model:ErgoForCausalLM"]),
    "remove_when": "vLLM's Ergo has a form in plain torch.",
}


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from torch.nn import functional

    return functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * weight


@pack.wrap(
    f"{_ERGO}.moe:ErgoMoE.__init__",
    reason="It makes CUDA events, and its router is bfloat16 in a model of any dtype.",
    **_SHARED,
)
def ergo_router(
    original: Callable[..., None], self: ErgoMoE, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    import torch

    if vllm_config.parallel_config.world_size_across_dp > 1:
        SUPPORT.refuse("Ergo on several ranks", "Its experts' norms need whole rows. Use one rank.")
    # Only the forward pass that `ergo_experts` replaces uses the events.
    with overridden(torch.cuda, "Event", object):
        original(self, vllm_config, *args, **kwargs)
    self.gate.to(vllm_config.model_config.dtype)


@pack.replace(
    f"{_ERGO}.moe:ErgoMoE.process_weights_after_loading",
    independent="It only hooks the experts' norms into a CUDA kernel.",
    reason="It refuses every kernel but vLLM's own.",
    **_SHARED,
)
def ergo_without_hook(self: ErgoMoE) -> None:
    """`ergo_experts` applies the norms."""


@pack.replace(
    f"{_ERGO}.moe:ErgoMoE.forward",
    reason="Each expert's output has a norm before the sum, which a Triton kernel applies.",
    **_SHARED,
)
def ergo_experts(self: ErgoMoE, x: Tensor) -> tuple[Tensor, Tensor]:
    import torch

    scores = self.gate(x)[0].float().sigmoid()
    ids = (scores + self.router_bias).topk(self.top_k).indices
    weights = scores.gather(1, ids)
    weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) * self.routed_scaling_factor
    # Each route is a row of its own, so that the experts do not add them up.
    experts: Any = self.experts.routed_experts
    rows, routes = x.repeat_interleave(self.top_k, 0), ids.reshape(-1, 1)
    ones = torch.ones_like(weights).reshape(-1, 1)
    outputs = experts.quant_method.run(experts, rows, ones, routes)
    normed = _norm(outputs.unflatten(0, ids.shape), experts.expert_output_norm_scale[ids], self.eps)
    return (normed * weights[..., None]).sum(1).to(x.dtype), self.shared_expert(x)


@pack.replace(
    f"{_ERGO}.attention:ErgoAttention.forward",
    reason="A CUDA kernel normalises and rotates the queries and keys.",
    **_SHARED,
)
def ergo_attention(self: ErgoAttention, positions: Tensor, x: Tensor, sequence_parallel: bool) -> Tensor:
    def normed(heads: Tensor, weight: Tensor) -> Tensor:
        return _norm(heads.unflatten(-1, (-1, self.head_dim)), weight, self.eps).flatten(-2).to(x.dtype)

    queries, keys, values = self.wqkv(x)[0].split([self.q_size, self.kv_size, self.kv_size], dim=-1)
    queries, keys = normed(queries, self.q_norm.weight), normed(keys, self.k_norm.weight)
    if self.rotary_emb is not None:
        queries, keys = self.rotary_emb(positions, queries, keys)
    output: Tensor = self.wo(self.attn(queries, keys, values))[0]
    return output


@pack.replace(
    f"{_ERGO}.ops.norm:residual_norm",
    reason="A Triton kernel mixes each branch into the residual.",
    **_SHARED,
)
def ergo_residuals(
    branch: Tensor,
    residual: Tensor,
    post_weight: Tensor,
    branch_coef: Tensor,
    residual_coef: Tensor,
    next_weight: Tensor,
    eps: float,
    shared: Tensor | None = None,
    shared_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if shared is not None and shared_scale is not None:
        branch = branch + _norm(shared, shared_scale, eps).to(branch.dtype)
    residual = branch_coef * _norm(branch, post_weight, eps) + residual_coef * residual
    return residual, _norm(residual, next_weight, eps).to(branch.dtype)
