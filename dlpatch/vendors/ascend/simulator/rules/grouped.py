"""The rules of the grouped product."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.host_memory import is_nz
from dlpatch.vendors.ascend.simulator.rules.operands import (
    FLOATS,
    HALVES,
    dtype_of,
    has_one_dtype,
    is_dense_or_transposed,
    ops_transformer,
)
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules, Source


def _outputs(weight: Tensor) -> int:
    """An int32 holds eight values."""
    return weight.shape[-1] * (8 if weight.dtype is torch.int32 else 1)


def _fills_tiles(weight: Tensor) -> bool:
    return weight.shape[-2] % 16 == weight.shape[-1] * weight.itemsize % 32 == 0


_HOST = "gmm/grouped_matmul/op_host"
GROUPED = OpRules("npu_grouped_matmul", ops_transformer(f"{_HOST}/op_api/aclnn_grouped_matmul.cpp"))
GROUPED.require("x and weight must not be empty lists", lambda c: c.x and c.weight)
GROUPED.require("group_type must be -1, 0 or 2", lambda c: c.group_type in (None, -1, 0, 2))
GROUPED.require("group_list_type must be 0 or 1 for floats", lambda c: c.group_list_type in (0, 1) or c.scale)
GROUPED.require(
    "a float weight must have x's dtype",
    lambda c: not c.weight[0].is_floating_point() or has_one_dtype(FLOATS, *c.x, *c.weight),
)
GROUPED.require(
    "one result needs groups, and results apart need none or several weights",
    lambda c: c.group_type != -1 if c.split_item in (2, 3) else c.group_type == -1 or len(c.weight) > 1,
)
GROUPED.require(
    "x's last axis must be the weight's K, and K and N at most 65535",
    lambda c: (
        c.group_type == 2
        or all(
            x.shape[-1] == weight.shape[-2] and max(weight.shape[-2], _outputs(weight)) <= 65535
            for x, weight in zip(c.x, c.weight, strict=False)
        )
    ),
)
GROUPED.require(
    "x must not be transposed when the rows are grouped",
    lambda c: c.group_type == 2 or all(x.is_contiguous() or not x.mT.is_contiguous() for x in c.x),
)
GROUPED.require(
    "group_list must be int64, with an entry for each of at most 1024 groups",
    lambda c: (
        not isinstance(c.group_list, torch.Tensor)
        or c.group_type == 2
        or (
            c.group_list.dtype is torch.int64
            and len(c.group_list) == len(c.weight[0] if c.weight[0].dim() == 3 else c.weight) <= 1024
        )
    ),
)
GROUPED.require(
    "a weight in NZ must be whole, with K a multiple of 16, and its rows a multiple of 32 bytes",
    lambda c: all(
        not is_nz(w) or (is_dense_or_transposed(w) and _fills_tiles(w if w.is_contiguous() else w.mT))
        for w in c.weight
    ),
)
for _text, _holds in {
    "there is one x and one weight, grouped by rows": lambda c: (
        len(c.x) == len(c.weight) == 1 and c.group_type == 0
    ),
    "x and weight must be float16": lambda c: has_one_dtype([torch.float16], *c.x, *c.weight),
    "N must be a multiple of 16": lambda c: c.weight[0].shape[-1] % 16 == 0,
}.items():
    GROUPED.require(_text, _holds, chips=ONLY_310P)


def _form(c: Call) -> str:
    """Names the bits of the inputs and of the weights, as CANN does."""
    if c.weight[0].is_floating_point():
        return "floats"
    return f"A{16 if c.x[0].is_floating_point() else 8}W{4 if c.weight[0].dtype is torch.int32 else 8}"


def _has_groups(c: Call, values: list[Tensor] | None, groups: int | None = None) -> bool:
    """Says whether there is a value for each matrix and output, and each of that many groups of inputs."""
    middle = () if groups is None else (groups,)
    wanted = [(*weight.shape[:-2], *middle, _outputs(weight)) for weight in c.weight]
    return [value.shape for value in values or ()] == wanted


def _divides_inputs(c: Call, values: list[Tensor] | None) -> bool:
    if not values or values[0].dim() != c.weight[0].dim():
        return False
    groups = values[0].shape[-2]
    return c.weight[0].shape[-2] % groups == 0 and _has_groups(c, values, groups)


def _restores_weights(c: Call) -> bool:
    return all(
        has_one_dtype([c.x[0].dtype], *values or ())
        and (_has_groups(c, values) or (_form(c) == "A16W4" and _divides_inputs(c, values)))
        for values in (c.antiquant_scale, c.antiquant_offset)
    )


def _scale_suits_result(c: Call) -> bool:
    pairs = {torch.bfloat16: torch.bfloat16, torch.float32: torch.float16, torch.int64: torch.int8}
    return _has_groups(c, c.scale) and pairs.get(c.scale[0].dtype) is dtype_of(c.output_dtype)


def _require(forms: str, text: str, holds: Callable[[Call], object], source: Source | None = None) -> None:
    GROUPED.require(f"in {forms}, {text}", lambda c: _form(c) not in forms or holds(c), source=source)


GROUPED.require(
    "a bias must have a value for each matrix and output", lambda c: not c.bias or _has_groups(c, c.bias)
)
GROUPED.require(
    "per_token_scale must be one float32 [M]",
    lambda c: (
        not c.per_token_scale
        or [(each.dtype, each.numel()) for each in c.per_token_scale] == [(torch.float32, len(c.x[0]))]
    ),
)
_require(
    "floats, A16W8 and A16W4",
    "the bias must be float32 beside bfloat16, and else have x's dtype",
    lambda c: has_one_dtype(
        [torch.float32 if c.x[0].dtype is torch.bfloat16 else c.x[0].dtype], *c.bias or ()
    ),
)
_require("floats, A16W8 and A16W4", "there are no scales", lambda c: not (c.scale or c.per_token_scale))
_require(
    "floats, A8W8 and A8W4",
    "there are no antiquant scales",
    lambda c: not (c.antiquant_scale or c.antiquant_offset),
)
_require("A16W8 and A16W4", "x must be float16 or bfloat16", lambda c: has_one_dtype(HALVES, *c.x))
_require(
    "A16W8 and A16W4",
    "the antiquant scale and offset must have x's dtype, and be by channel unless the weights are int4",
    _restores_weights,
)
_require(
    "A8W8",
    "the scale must be by channel: bfloat16 for bfloat16, float32 for float16, and int64 for int8",
    lambda c: dtype_of(c.output_dtype) is torch.int32 or _scale_suits_result(c),
)
_require(
    "A8W8",
    "the bias must be int32 or bfloat16",
    lambda c: has_one_dtype((torch.int32, torch.bfloat16), *c.bias or ()),
)
_TILING = ops_transformer(f"{_HOST}/op_tiling/grouped_matmul_tiling.cpp")
_require(
    "A8W4",
    "the scale must be int64 [matrices, groups, N], with groups that divide K",
    lambda c: _divides_inputs(c, c.scale) and c.scale[0].dtype is torch.int64,
    _TILING,
)
_require(
    "A8W4",
    "K must be a multiple of 64 up to 18432",
    lambda c: c.x[0].shape[1] % 64 == 0 and c.x[0].shape[1] <= 18432,
    _TILING,
)
_require(
    "A8W4",
    "the kernel reads a float32 bias, per_token_scale, and counts that are not cumulative",
    lambda c: c.bias and c.bias[0].dtype is torch.float32 and c.per_token_scale and c.group_list_type == 1,
    ops_transformer("gmm/grouped_matmul/op_kernel/grouped_matmul_antiquant_a8w4_msd.h"),
)

_ROUNDING = "gmm/quant_grouped_matmul_dequant/op_host"
ROUNDING = OpRules(
    "npu_quant_grouped_matmul_dequant",
    Source("ChunnX/ops-transformer", "334b050", f"{_ROUNDING}/op_api/aclnn_quant_grouped_matmul_dequant.cpp"),
)
ROUNDING.not_built_for(A2_A3)
ROUNDING.not_built_for(ONLY_310P, before=(8, 5))
ROUNDING.require(
    "x must be float16, the weight int8, its scale float32 or int64, and group_list int64",
    lambda c: (
        (c.x.dtype, c.quantized_weight.dtype, c.group_list.dtype) == (torch.float16, torch.int8, torch.int64)
        and c.weight_scale.dtype in (torch.float32, torch.int64)
    ),
)
ROUNDING.require("there is no bias or x_offset", lambda c: c.bias is None and c.x_offset is None)
ROUNDING.require(
    "the weight must be a contiguous [groups, N, K], with N and K multiples of 16",
    lambda c: (
        c.quantized_weight.is_contiguous()
        and c.quantized_weight.shape[1] % 16 == c.quantized_weight.shape[2] % 16 == 0
    ),
)
ROUNDING.require(
    "x must be [M, K], the scale [groups, N], and group_list [groups]",
    lambda c: (
        c.quantized_weight.shape == (*c.weight_scale.shape, *c.x.shape[1:])
        and c.group_list.shape == c.weight_scale.shape[:1]
    ),
    source=Source(
        "ChunnX/ops-transformer", "334b050", f"{_ROUNDING}/quant_grouped_matmul_dequant_tiling.cpp"
    ),
)
ROUNDING.require("the weight must not be in NZ", lambda c: not is_nz(c.quantized_weight), before=(9, 1))
