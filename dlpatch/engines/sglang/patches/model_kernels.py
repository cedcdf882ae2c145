"""Patches for model code that names CUDA, launches a Triton kernel or compiles itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import models_calling, models_of, pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITHOUT_TRITON

if TYPE_CHECKING:
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.models.minimax_m2 import MiniMaxM2QKRMSNorm
    from torch import Tensor

_FUSED_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:fused_moe"
_GATED_SUM = "sglang.kernels.ops.elementwise.elementwise:fused_gate_sigmoid_mul_add"
_ZERO_EXPERTS = "sglang.kernels.ops.moe.ep_moe_kernels:zero_experts_compute_triton"
_TRITON = "It launches a Triton kernel."
_HAS_TORCH = "SGLang has plain torch for it on a platform without Triton."


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    order=1,
    reason='Some models make their tensors on "cuda".',
    remove_when="Every model makes its tensors on the default device.",
)
def build_on_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.shared.cuda import CudaMeansDevice

    with CudaMeansDevice(active.context()):
        return original(*args, **kwargs)


@pack.wrap(
    "sglang.srt.model_executor.model_runner:ModelRunner.forward",
    reason="Several models compile parts of themselves in their first steps, and again for new shapes.",
    remove_when="A platform can switch off SGLang's use of torch.compile.",
)
def uncompiled_models(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    with torch.compiler.set_stance("force_eager"):
        return original(*args, **kwargs)


@pack.replace(
    _FUSED_MOE,
    feature=models_calling(_FUSED_MOE),
    reason=_TRITON,
    remove_when=_HAS_TORCH,
)
def experts_without_layer(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: StandardTopKOutput,
    moe_runner_config: MoeRunnerConfig | None = None,
    *unnamed: Any,
    **unknown: Any,
) -> Tensor:
    from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig

    from dlpatch.engines.sglang.layers.moe import run_experts
    from dlpatch.engines.shared.layers.arguments import refuse_unknown

    refuse_unknown("fused_moe", unknown | {f"#{place}": value for place, value in enumerate(unnamed, 6)})
    config = moe_runner_config or MoeRunnerConfig()
    return run_experts(active.context(), hidden_states, w1, w2, topk_output, config)


@pack.replace(
    _GATED_SUM,
    feature=models_calling(_GATED_SUM),
    requires=WITHOUT_TRITON,
    reason=_TRITON,
    remove_when=_HAS_TORCH,
)
def add_gated_shared_expert(
    hidden_states: Tensor, gate_weight: Tensor, shared_output: Tensor, final_hidden_states: Tensor
) -> None:
    from torch.nn import functional

    final_hidden_states.add_(functional.linear(hidden_states, gate_weight[None]).sigmoid() * shared_output)


@pack.replace(
    _ZERO_EXPERTS,
    feature=models_calling(_ZERO_EXPERTS),
    reason=_TRITON,
    remove_when=_HAS_TORCH,
)
def identity_experts(
    expert_indices: Tensor,
    expert_scales: Tensor,
    num_experts: int,
    zero_expert_type: str,
    hidden_states: Tensor,
) -> Tensor:
    """Returns the part of the experts that pass their input on, and takes them out of the routing."""
    from sglang.srt.runtime_context import get_parallel

    is_identity = expert_indices >= num_experts
    weight = (expert_scales * is_identity).sum(-1, keepdim=True) * (zero_expert_type == "identity")
    expert_indices.masked_fill_(is_identity, 0)
    expert_scales.masked_fill_(is_identity, 0)
    # Every rank adds this, and their results are then summed.
    return (hidden_states * weight / get_parallel().tp_size).to(hidden_states.dtype)  # type: ignore[no-any-return]


@pack.replace(
    "sglang.srt.models.minimax_m2:MiniMaxM2QKRMSNorm._forward_naive",
    feature=models_of("minimax_m2"),
    requires=WITHOUT_TRITON,
    reason=_TRITON,
    remove_when=_HAS_TORCH,
)
def norm_across_ranks(self: MiniMaxM2QKRMSNorm, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return self._q_norm(q), self._k_norm(k)
