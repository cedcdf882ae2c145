"""Routing and experts: mcoplib sorts the tokens by expert, and its Triton kernel multiplies them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from mcoplib.triton_fused_moe import fused_moe_triton_kernel, tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.maca.kernels.dense import gate
from dlpatch.vendors.maca.kernels.library import moe_ops

__all__ = ["KERNELS", "TILE", "Launch", "multiply", "run_experts", "unsupported_experts"]

_AS_GIVEN, _SIGMOID = 0, 1
#: topk_softmax ends with a bias, and from mcoplib 0.4.13 on with a mask of padding. Neither has a default.
_NO_BIAS_OR_PADDING = (None,) * sum(
    argument.name in ("bias", "is_padding") for argument in moe_ops.topk_softmax.default._schema.arguments
)
_MAX_GROUPS = _MAX_TOP_K = 32
_MAX_EXPERTS = 960  # the sort pads the count to whole warps of 64, and must stay below 1024
TILE = 64


class SoftmaxRouting(contracts.MoeRouting):
    @classmethod
    def unsupported(cls, spec: contracts.RoutingSpec) -> str | None:
        plain = spec.scoring == "softmax" and not spec.biased and spec.top_groups == spec.groups
        return None if plain else "topk_softmax has no groups, bias or sigmoid"

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec = self.spec
        weights = logits.new_empty((len(logits), spec.top_k), dtype=torch.float32)
        ids, rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        if len(logits):
            scores = logits.float().contiguous()
            moe_ops.topk_softmax(weights, ids, rows, scores, spec.renormalize, *_NO_BIAS_OR_PADDING)
        return weights if spec.scale == 1 else weights * spec.scale, ids


class GroupedRouting(contracts.MoeRouting):
    @classmethod
    def unsupported(cls, spec: contracts.RoutingSpec) -> str | None:
        if not spec.biased and spec.top_groups < spec.groups:
            return "grouped_topk ranks a group by its two best experts, which needs a bias"
        if spec.groups > _MAX_GROUPS or spec.top_k > _MAX_TOP_K:
            return f"grouped_topk takes up to {_MAX_GROUPS} groups and {_MAX_TOP_K} experts a token"
        return None

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not len(logits):
            return super().__call__(logits, bias)
        spec = self.spec
        choice = spec.groups, spec.top_groups, spec.top_k, spec.renormalize, spec.scale
        scores, scoring = logits.float().contiguous(), _SIGMOID
        if spec.scoring == "softmax":
            scores, scoring = scores.softmax(-1), _AS_GIVEN
        bias = scores.new_zeros(spec.experts) if bias is None else bias
        weights, ids = moe_ops.grouped_topk(scores, *choice, bias, scoring)
        return weights, ids


class Blocks(NamedTuple):
    """The (token, choice) pairs, sorted into blocks that each belong to one expert."""

    size: int
    pairs: Tensor
    experts: Tensor  # -1 for an expert that is held elsewhere: its results are zeros
    used_pairs: Tensor


class Launch(NamedTuple):
    """One of the two products. It has a result for each pair."""

    #: Each is the input of `uses` consecutive pairs.
    rows: Tensor
    uses: int
    blocks: Blocks
    #: The pairs' weights, if this product applies them.
    weights: Tensor | None
    dtype: torch.dtype

    def run(self, kernel: Callable[..., object], matrices: Tensor, axes: int, **others: object) -> Tensor:
        """Gives a Triton kernel, whose grid has that many axes, the arguments that they all take."""
        rows, blocks, outputs = self.rows, self.blocks, matrices.shape[1]
        result = rows.new_empty((len(rows) * self.uses, outputs), dtype=self.dtype)
        kernel(
            grid=(len(blocks.experts) * -(-outputs // TILE), 1)[:axes],
            a_ptr=rows,
            b_ptr=matrices,
            c_ptr=result,
            topk_weights_ptr=self.weights,
            sorted_token_ids_ptr=blocks.pairs,
            expert_ids_ptr=blocks.experts,
            num_tokens_post_padded_ptr=blocks.used_pairs,
            N=outputs,
            K=rows.shape[1],
            EM=len(blocks.pairs),
            num_valid_tokens=len(result),
            stride_am=rows.stride(0),
            stride_ak=rows.stride(1),
            stride_be=matrices.stride(0),
            stride_bk=matrices.stride(2),
            stride_bn=matrices.stride(1),
            stride_cm=result.stride(0),
            stride_cn=result.stride(1),
            top_k=self.uses,
            MUL_ROUTED_WEIGHT=self.weights is not None,
            compute_type=tl.bfloat16 if self.dtype == torch.bfloat16 else tl.float16,
            BLOCK_SIZE_M=blocks.size,
            BLOCK_SIZE_N=TILE,
            GROUP_SIZE_M=1,
            SPLIT_K=1,
            **others,
        )
        return result


def multiply(launch: Launch, matrices: Tensor, **quantisation: object) -> Tensor:
    return launch.run(fused_moe_triton_kernel, matrices, 2, E=len(matrices), **_PLAIN | quantisation)


_PLAIN: dict[str, object] = {
    **dict.fromkeys(("b_bias_ptr", "a_scale_ptr", "b_scale_ptr")),
    **dict.fromkeys(("stride_asm", "stride_ask", "stride_bse", "stride_bsk", "stride_bsn"), 0),
    **dict.fromkeys(("stride_bbe", "stride_bbn", "group_n", "group_k"), 0),
    **dict.fromkeys(("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "per_channel_quant"), False),
    **dict.fromkeys(("HAS_BIAS", "naive_block_assignment"), False),
    "BLOCK_SIZE_K": TILE,
    "FAST_F32_TO_BF16": True,
}


def _sort(spec: contracts.ExpertsSpec, ids: Tensor) -> Blocks:
    size = 16 if len(ids) <= 32 else TILE
    count = -(-ids.numel() // size) + spec.experts
    pairs, experts, used = (ids.new_empty(length) for length in (count * size, count, 1))
    moe_ops.moe_align_block_size(ids, spec.experts, size, pairs, experts, used, None)
    if spec.local:
        experts = experts - spec.held.start
        experts = experts.masked_fill((experts < 0) | (experts >= len(spec.held)), -1)
    return Blocks(size, pairs, experts, used)


def unsupported_experts(spec: contracts.ExpertsSpec) -> str | None:
    return f"mcoplib sorts up to {_MAX_EXPERTS} experts" if spec.experts > _MAX_EXPERTS else None


def run_experts(
    spec: contracts.ExpertsSpec,
    product: Callable[[Launch, Any], Tensor],
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    *matrices: Any,
) -> Tensor:
    """`product` gets each of `matrices`, which are gate_up and down."""
    result, (gate_up, down) = x.new_empty(x.shape), matrices
    if len(x):
        blocks = _sort(spec, ids.contiguous())
        inner = gate(product(Launch(x, ids.shape[1], blocks, None, x.dtype), gate_up), spec.activation)
        outputs = product(Launch(inner, 1, blocks, weights.contiguous(), x.dtype), down)
        moe_ops.moe_sum(outputs.view(*ids.shape, -1), result)
    return result


class Experts(contracts.Experts):
    @classmethod
    def unsupported(cls, spec: contracts.ExpertsSpec) -> str | None:
        return unsupported_experts(spec)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return run_experts(self.spec, multiply, x, weights, ids, gate_up, down)


KERNELS = (SoftmaxRouting, GroupedRouting, Experts)
