"""Routing and experts: mcoplib sorts the tokens by expert, and its Triton kernel multiplies them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from mcoplib.triton_fused_moe import fused_moe_triton_kernel, tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.maca.kernels.dense import gate
from dlpatch.vendors.maca.kernels.library import moe_ops

__all__ = ["KERNELS"]

_AS_GIVEN, _SIGMOID = 0, 1
#: topk_softmax ends with a bias, and from mcoplib 0.4.13 on with a mask of padding. Neither has a default.
_NO_BIAS_OR_PADDING = (None,) * sum(
    argument.name in ("bias", "is_padding") for argument in moe_ops.topk_softmax.default._schema.arguments
)
_MAX_GROUPS = _MAX_TOP_K = 32
_MAX_EXPERTS = 960  # the sort pads the count to whole warps of 64, and must stay below 1024
_TILE = 64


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


class _Blocks(NamedTuple):
    """The (token, choice) pairs, sorted into blocks that each belong to one expert."""

    size: int
    pairs: Tensor
    experts: Tensor  # -1 for an expert that is held elsewhere: its results are zeros
    used_pairs: Tensor


class Experts(contracts.Experts):
    @classmethod
    def unsupported(cls, spec: contracts.ExpertsSpec) -> str | None:
        return f"mcoplib sorts up to {_MAX_EXPERTS} experts" if spec.experts > _MAX_EXPERTS else None

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        result = x.new_empty(x.shape)
        if len(x):
            blocks = self._sort(ids.contiguous())
            inner = gate(_multiply(x, gate_up, blocks, uses=ids.shape[1]), self.spec.activation)
            outputs = _multiply(inner, down, blocks, uses=1, weights=weights.contiguous())
            moe_ops.moe_sum(outputs.view(*ids.shape, -1), result)
        return result

    def _sort(self, ids: Tensor) -> _Blocks:
        spec, size = self.spec, 16 if len(ids) <= 32 else _TILE
        count = -(-ids.numel() // size) + spec.experts
        pairs, experts, used = (ids.new_empty(length) for length in (count * size, count, 1))
        moe_ops.moe_align_block_size(ids, spec.experts, size, pairs, experts, used, None)
        if spec.local:
            experts = experts - spec.held.start
            experts = experts.masked_fill((experts < 0) | (experts >= len(spec.held)), -1)
        return _Blocks(size, pairs, experts, used)


def _multiply(
    rows: Tensor, matrices: Tensor, blocks: _Blocks, uses: int, weights: Tensor | None = None
) -> Tensor:
    """Returns a result for each pair. Each of `rows` is the input of `uses` consecutive pairs."""
    held, outputs, inputs = matrices.shape
    result = rows.new_empty(len(rows) * uses, outputs)
    fused_moe_triton_kernel(
        grid=(len(blocks.experts) * -(-outputs // _TILE), 1),
        a_ptr=rows,
        b_ptr=matrices,
        c_ptr=result,
        topk_weights_ptr=weights,
        sorted_token_ids_ptr=blocks.pairs,
        expert_ids_ptr=blocks.experts,
        num_tokens_post_padded_ptr=blocks.used_pairs,
        E=held,
        N=outputs,
        K=inputs,
        EM=len(blocks.pairs),
        num_valid_tokens=len(result),
        stride_am=rows.stride(0),
        stride_ak=rows.stride(1),
        stride_be=matrices.stride(0),
        stride_bk=matrices.stride(2),
        stride_bn=matrices.stride(1),
        stride_cm=result.stride(0),
        stride_cn=result.stride(1),
        top_k=uses,
        MUL_ROUTED_WEIGHT=weights is not None,
        compute_type=tl.bfloat16 if rows.dtype == torch.bfloat16 else tl.float16,
        BLOCK_SIZE_M=blocks.size,
        BLOCK_SIZE_N=_TILE,
        BLOCK_SIZE_K=_TILE,
        GROUP_SIZE_M=1,
        SPLIT_K=1,
        FAST_F32_TO_BF16=True,
        naive_block_assignment=False,
        **_NO_BIAS_OR_QUANTISATION,
    )
    return result


_NO_BIAS_OR_QUANTISATION = {
    **dict.fromkeys(("b_bias_ptr", "a_scale_ptr", "b_scale_ptr")),
    **dict.fromkeys(("stride_asm", "stride_ask", "stride_bse", "stride_bsk", "stride_bsn"), 0),
    **dict.fromkeys(("stride_bbe", "stride_bbn", "group_n", "group_k"), 0),
    **dict.fromkeys(("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "per_channel_quant"), False),
    "HAS_BIAS": False,
}

KERNELS = (SoftmaxRouting, GroupedRouting, Experts)
