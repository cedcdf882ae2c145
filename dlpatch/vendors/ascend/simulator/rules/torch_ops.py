"""torch's own ops: those that a chip lacks, and those that it runs on its slow AI CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.rules.operands import FLOATS, ops_nn
from dlpatch.vendors.ascend.simulator.rules.rule import ONLY_310P, OpRules, Source

__all__ = ["AI_CORE", "runs_on_ai_cpu"]


def _ops_math(file: str) -> Source:
    return Source("hicann/ops-math", "v9.0.0", file)


def _lacked_by_310p(op: str, source: Source) -> OpRules:
    rules = OpRules(f"aten.{op}", source)
    rules.not_built_for(ONLY_310P)
    return rules


_INDEX_FILL = ops_nn("index/index_fill_d/op_api/aclnn_index_fill.cpp")
INDEX_FILL = _lacked_by_310p("index_fill", _INDEX_FILL)
INDEX_FILL_IN_PLACE = _lacked_by_310p("index_fill_", _INDEX_FILL)
MAX_POOL_3D = _lacked_by_310p(
    "max_pool3d_with_indices",
    ops_nn("pooling/max_pool3d_with_argmax_v2/op_api/aclnn_max_pool3d_with_argmax.cpp", "v9.0.0"),
)


class OnAiCore(NamedTuple):
    """The dtypes in which the AI core runs an op. The AI CPU runs the others."""

    #: The names under `torch.ops.aten`, without the underscores at their ends.
    names: str
    on_a2_a3: tuple[torch.dtype, ...]
    on_310p: tuple[torch.dtype, ...]
    source: Source


_I8, _I16, _I32, _I64, _U8, _BOOL = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool
_SCATTERED = (*FLOATS, _I32, _I8, _U8)
AI_CORE = [
    OnAiCore("argmax", (*FLOATS, _I32, _I64), FLOATS, _ops_math("math/arg_max_v2/op_api/argmax_v2.cpp")),
    OnAiCore(
        "amax",
        (*FLOATS, _BOOL, _U8, _I8, _I32, _I64),
        (*FLOATS, _BOOL, _U8, _I32),
        _ops_math("math/reduce_max/op_api/reduce_max.cpp"),
    ),
    OnAiCore(
        "bitwise_and and iand",
        (_BOOL, _I16, _I32, _I64),
        (_BOOL, _I16, _I32),
        _ops_math("math/bitwise_and/op_api/bitwiseand.cpp"),
    ),
    OnAiCore(
        "bitwise_xor xor ixor",
        (_BOOL, _I16, _I32, _I64),
        (_BOOL, _I16, _I32),
        _ops_math("math/bitwise_xor/op_api/bitwise_xor.cpp"),
    ),
    OnAiCore(
        "bitwise_right_shift rshift irshift", (), (), _ops_math("math/right_shift/op_api/right_shift.cpp")
    ),
    OnAiCore("cumsum", (*FLOATS, _I32), (*FLOATS, _I32), _ops_math("math/cumsum/op_api/cumsum.cpp")),
    OnAiCore(
        "floor_divide", (*_SCATTERED, _I64), _SCATTERED, _ops_math("math/floor_div/op_api/floordiv.cpp")
    ),
    OnAiCore(
        "masked_fill",
        (*FLOATS, _BOOL, _I8, _I32),
        (*FLOATS, _BOOL, _I8, _I32),
        _ops_math("conversion/masked_fill/op_api/masked_fill.cpp"),
    ),
    OnAiCore("searchsorted", (), (), _ops_math("math/search_sorted/op_api/searchsorted.cpp")),
    OnAiCore("sort argsort", FLOATS, FLOATS, _ops_math("math/sort/op_api/sort.cpp")),
    OnAiCore("topk", FLOATS, FLOATS, _ops_math("math/topk/op_host/op_api/topk.cpp")),
    OnAiCore(
        "uniform exponential",
        FLOATS,
        (),
        _ops_math("random/dsa_random_uniform/op_host/op_api/aclnn_uniform.cpp"),
    ),
    OnAiCore(
        "index_put index_put_impl",
        (*FLOATS, _BOOL, _I8, _I32),
        (),
        ops_nn("index/index_put_v2/op_api/aclnn_index_put_impl.cpp", "v9.0.0"),
    ),
    OnAiCore(
        "scatter scatter_add",
        _SCATTERED,
        (),
        ops_nn("index/scatter_elements_v2/op_host/op_api/scatter_elements.cpp", "v9.0.0"),
    ),
]
_BY_NAME = {name: row for row in AI_CORE for name in row.names.split()}


def runs_on_ai_cpu(op: str, args: Sequence[Any], kwargs: dict[str, Any], chip: str) -> bool:
    """Judges by the dtype alone. Some shapes of the indexing ops go to the other unit."""
    row = _BY_NAME.get(op.strip("_"))
    if row is None or not isinstance(args[0], Tensor):
        return False
    dtype = args[0].dtype
    if row.names == "cumsum":
        widens = op == "cumsum" and not dtype.is_floating_point
        dtype = kwargs["out"].dtype if "out" in kwargs else kwargs.get("dtype") or (_I64 if widens else dtype)
    return dtype not in (row.on_310p if chip == "310P" else row.on_a2_a3)
