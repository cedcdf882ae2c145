"""The rules of quantisation and of the quantised products."""

from __future__ import annotations

import torch

from dlpatch.vendors.ascend.simulator.host_memory import is_nz
from dlpatch.vendors.ascend.simulator.rules.operands import (
    FLOATS,
    HALVES,
    dtype_of,
    has_one_dtype,
    is_dense_or_transposed,
    ops_nn,
    require_floats,
)
from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules

QUANT = OpRules("npu_dynamic_quant", ops_nn("quant/dynamic_quant/op_host/dynamic_quant_tiling.cpp"))
require_floats(QUANT, "input", "smooth_scales", allowed=HALVES)
QUANT.require("the input must have 2 to 8 axes", lambda c: 2 <= c.input.dim() <= 8 and c.input.shape[-1])
QUANT.require(
    "smooth_scales must have a value for each column, and a row for each group",
    lambda c: (
        c.smooth_scales is None
        or c.smooth_scales.shape
        == (*(() if c.group_index is None else c.group_index.shape), c.input.shape[-1])
    ),
)


def _quantise_dtypes_fit(c: Call) -> bool:
    if not c.div_mode:
        return c.input.dtype is torch.float32 or has_one_dtype(HALVES, c.input, c.scales, c.zero_points)
    if c.scales.dtype is torch.bfloat16:
        return has_one_dtype([torch.bfloat16], c.input, c.zero_points)
    integers = torch.int8, torch.uint8, torch.int32
    return c.scales.dtype in FLOATS and has_one_dtype(integers, c.zero_points)


# torch_npu calls CANN's Quantize to divide, and AscendQuantV3 to multiply.
QUANTISE = OpRules("npu_quantize", ops_nn("quant/quantize/op_api/aclnn_quantize.cpp", "v9.0.0"))
require_floats(QUANTISE, "input")
QUANTISE.require(
    "dividing needs integer zero points or bfloat16 throughout, and multiplying needs the input's dtype",
    _quantise_dtypes_fit,
)
QUANTISE.require(
    "the scales and zero points must be [1], or have a value for each index of the axis",
    lambda c: (
        (c.zero_points is None or c.zero_points.shape == c.scales.shape)
        and (not c.div_mode or c.scales.shape in ((1,), (c.input.shape[c.axis],)))
    ),
)

_GATE = "quant/dequant_swiglu_quant/op_host/dequant_swiglu_quant"
GATE = OpRules("npu_dequant_swiglu_quant", ops_nn(f"{_GATE}_tiling_base.cpp"))
GATE.not_built_for(ONLY_310P, source=ops_nn(f"{_GATE}_def.cpp"))
require_floats(GATE, "x", allowed=(*HALVES, torch.int32))
GATE.require(
    "x must have 2 or more axes, none empty, and an even width",
    lambda c: c.x.dim() > 1 and c.x.numel() and c.x.shape[-1] % 2 == 0,
)
GATE.require(
    "x in int32 needs a weight_scale in float32",
    lambda c: c.x.is_floating_point() or getattr(c.weight_scale, "dtype", None) is torch.float32,
)
GATE.require(
    "with a group_index, x must be int32 or bfloat16, and a multiple of 64 wide",
    lambda c: c.group_index is None or (c.x.dtype is not torch.float16 and c.x.shape[-1] % 64 == 0),
    source=ops_nn(f"{_GATE}_tiling.cpp"),
)


def _result(c: Call) -> object:
    return dtype_of(c.output_dtype)


def _is_int8(c: Call) -> bool:
    return c.x2.dtype is torch.int8


def _bias_fits(c: Call) -> bool:
    """Says whether the product takes the bias. One of floats is added after the scales."""
    if c.bias is None or c.bias.dtype is torch.int32:
        return True
    is_scaled_late = _result(c) is torch.bfloat16 or c.pertoken_scale is not None
    return is_scaled_late and c.bias.dtype in (torch.float32, _result(c))


_PRODUCT = "matmul/quant_batch_matmul_v3/op_api/aclnn_quant_matmul_v4.cpp"
PRODUCT = OpRules("npu_quant_matmul", ops_nn(_PRODUCT))
PRODUCT.require(
    "x1 and x2 must both be int8, or both packed in int32",
    lambda c: has_one_dtype((torch.int8, torch.int32), c.x1, c.x2),
)
PRODUCT.require(
    "x1 and x2 must have 2 to 6 axes, none empty",
    lambda c: all(2 <= x.dim() <= 6 and x.numel() for x in (c.x1, c.x2)),
)
PRODUCT.require(
    "x1's last axis must be x2's K", lambda c: not _is_int8(c) or c.x1.shape[-1] == c.x2.shape[-2]
)
PRODUCT.require(
    "the dense axis of x1 and of x2 must be at most 65535",
    lambda c: all(x.shape[-1 if x.stride(-1) == 1 else -2] <= 65535 for x in (c.x1, c.x2)),
)
PRODUCT.require(
    "scale must be [1] or [N]", lambda c: not _is_int8(c) or c.scale.shape in ((1,), c.x2.shape[-1:])
)
PRODUCT.require(
    "a scale in bfloat16 needs a result in bfloat16 or int32",
    lambda c: c.scale.dtype is not torch.bfloat16 or _result(c) in (torch.bfloat16, torch.int32),
)
PRODUCT.require(
    "pertoken_scale must be float32 [M], with a result in float16 or bfloat16",
    lambda c: (
        c.pertoken_scale is None
        or (
            c.pertoken_scale.dtype is torch.float32
            and c.pertoken_scale.shape == c.x1.shape[-2:-1]
            and _result(c) in HALVES
        )
    ),
)
PRODUCT.require(
    "a scale in int64 needs a result in int8 or float16, and no pertoken_scale",
    lambda c: (
        c.scale.dtype is not torch.int64
        or not _is_int8(c)
        or (_result(c) in (torch.int8, torch.float16) and c.pertoken_scale is None)
    ),
)
PRODUCT.require(
    "x2 in NZ must be transposed, as the op itself would lay it out",
    lambda c: not is_nz(c.x2) or c.x2.mT.is_contiguous(),
    chips=ONLY_310P,
)
PRODUCT.require("a bias of floats needs pertoken_scale or a result in bfloat16", _bias_fits)
PRODUCT.require("an offset needs a result in int8", lambda c: c.offset is None or _result(c) is torch.int8)
PRODUCT.require(
    "the result must be int8 or float16", lambda c: _result(c) in (torch.int8, torch.float16), chips=ONLY_310P
)
PRODUCT.require(
    "there is no pertoken_scale", lambda c: c.pertoken_scale is None, chips=ONLY_310P, before=(9, 0)
)


def _unpacked_shape(c: Call) -> tuple[int, int]:
    """Returns K and N. An int32 holds eight values along the dense axis."""
    inputs, outputs = c.weight.shape[-2:]
    if c.weight.dtype is not torch.int32:
        return inputs, outputs
    return (inputs, 8 * outputs) if c.weight.is_contiguous() else (8 * inputs, outputs)


def _scale_fits(c: Call) -> bool:
    (inputs, outputs), group = _unpacked_shape(c), c.antiquant_group_size
    shapes = [(-(-inputs // group), outputs)] if group else [(1,), (1, 1), (outputs,), (1, outputs)]
    return all(x is None or x.shape in shapes for x in (c.antiquant_scale, c.antiquant_offset))


WEIGHT_ONLY = OpRules(
    "npu_weight_quant_batchmatmul",
    ops_nn("matmul/weight_quant_batch_matmul_v2/op_host/op_api/aclnn_weight_quant_batch_matmul_v2.cpp"),
)
require_floats(WEIGHT_ONLY, "x", "antiquant_scale", "antiquant_offset", allowed=HALVES)
WEIGHT_ONLY.require(
    "the weight must be int8, or packed in int32", lambda c: c.weight.dtype in (torch.int8, torch.int32)
)
WEIGHT_ONLY.require("there are no 4-bit weights", lambda c: c.weight.dtype is torch.int8, chips=ONLY_310P)
WEIGHT_ONLY.require(
    "x and the weight must be matrices, not empty, and dense or transposed",
    lambda c: all(x.dim() == 2 and x.numel() and is_dense_or_transposed(x) for x in (c.x, c.weight)),
    chips=A2_A3,
)
WEIGHT_ONLY.require(
    "the weight must be [K, N], both at most 65535",
    lambda c: c.x.shape[1] == _unpacked_shape(c)[0] and max(_unpacked_shape(c)) <= 65535,
    chips=A2_A3,
)
WEIGHT_ONLY.require(
    "a group must be a multiple of 32 below K",
    lambda c: c.antiquant_group_size % 32 == 0 and 0 <= c.antiquant_group_size < c.x.shape[-1],
)
WEIGHT_ONLY.require("the scale and the offset must have a value for each group and output", _scale_fits)
WEIGHT_ONLY.require(
    "the scales of groups must be transposed exactly if the weight is",
    lambda c: not c.antiquant_group_size or c.antiquant_scale.is_contiguous() == c.weight.is_contiguous(),
)
WEIGHT_ONLY.require(
    "the bias must be float32 beside bfloat16, and else float16",
    lambda c: has_one_dtype([torch.float32 if c.x.dtype is torch.bfloat16 else torch.float16], c.bias),
)
