"""Native launches for the small torch ops that engines run between kernels.

Each takes the op's result and its arguments, and returns None for a case that it does not cover.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlpatch.vendors.cpu.launch import DTYPES, FLOATS, MAX_RANK, Kernel

__all__ = ["MOVES"]

Launches = list[tuple[Kernel, dict[str, Tensor]]]


def _dense_rows(tensor: Tensor) -> bool:
    return tensor.dim() == 0 or tensor.shape[-1] == 1 or tensor.stride(-1) == 1


def _full_rank(tensor: Tensor) -> Tensor:
    return tensor.view(*[1] * (MAX_RANK - tensor.dim()), *tensor.shape)


def _copy(output: Tensor, source: Any, *_: Any, **__: Any) -> Launches | None:
    if not isinstance(source, Tensor) or source.dtype not in DTYPES:
        return None
    if source.dtype != output.dtype and not (source.dtype in FLOATS and output.dtype in FLOATS):
        return None
    source = source.expand(output.shape)
    if output.dim() > MAX_RANK or not (_dense_rows(source) and _dense_rows(output)):
        return None
    return [(Kernel("copy"), {"source": _full_rank(source), "output": _full_rank(output)})]


def _copy_into(output: Tensor, _: Tensor, source: Any, non_blocking: bool = False) -> Launches | None:
    return _copy(output, source)


def _concatenate(output: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Launches | None:
    parts = [part for part in parts if part.numel()]
    launches: Launches = []
    for place, part in zip(output.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        copy = _copy(place, part)
        if copy is None:
            return None
        launches += copy
    return launches


def _stack(output: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Launches | None:
    return _concatenate(output, [part.unsqueeze(dim) for part in parts], dim)


def _gather(output: Tensor, table: Tensor, index: Tensor, wraps: bool = False) -> Launches | None:
    if table.dim() != 2 or table.dtype not in DTYPES or index.dtype not in (torch.int32, torch.int64):
        return None
    if not (_dense_rows(table) and index.is_contiguous() and output.is_contiguous()):
        return None
    operands = {"table": table, "output": output.view(-1, table.shape[1]), "index": index.view(-1)}
    return [(Kernel("gather", wraps=wraps), operands)]


def _embedding(output: Tensor, table: Tensor, index: Tensor, *_: Any, **__: Any) -> Launches | None:
    return _gather(output, table, index)


def _gather_columns(output: Tensor, source: Tensor, dim: int, index: Tensor, **_: Any) -> Launches | None:
    operands = {"source": source, "output": output, "index": index}
    if not 0 < source.dim() <= MAX_RANK or (dim + 1) % source.dim() or source.shape[:-1] != index.shape[:-1]:
        return None
    if source.dtype not in FLOATS or not all(map(_dense_rows, operands.values())):
        return None
    return [(Kernel("gather_columns"), {name: _full_rank(each) for name, each in operands.items()})]


def _index_select(output: Tensor, table: Tensor, dim: int, index: Tensor) -> Launches | None:
    if dim == 0:
        return _gather(output, table, index)
    return _gather_columns(output, table, dim, index.expand(*table.shape[:-1], index.numel()))


def _constant(output: Tensor, *_: Any, **__: Any) -> Launches | None:
    return _copy(output, output.clone())


def _sum(output: Tensor, parts: Tensor, dims: Sequence[int] | None, *_: Any, **__: Any) -> Launches | None:
    """Covers the sum over each token's experts."""
    if parts.dim() != 3 or dims not in ([1], [-2]) or not parts.dtype == output.dtype in FLOATS:
        return None
    output = output.squeeze(1) if output.dim() == 3 else output
    if not (_dense_rows(parts) and _dense_rows(output)):
        return None
    weights = parts.new_ones(parts.shape[:2], dtype=torch.float32)
    return [(Kernel("mix_experts"), {"parts": parts, "output": output, "weights": weights})]


def _index(output: Tensor, table: Tensor, indices: Sequence[Tensor]) -> Launches | None:
    return _gather(output, table, indices[0], wraps=True) if len(indices) == 1 else None


def _arithmetic(operation: str, output: Tensor, left: Any, right: Any, alpha: float = 1) -> Launches | None:
    if alpha != 1 or output.dtype not in FLOATS or output.dim() > MAX_RANK or not _dense_rows(output):
        return None
    operands = {"output": _full_rank(output)}
    for name, value in ("left", left), ("right", right):
        operand = value if isinstance(value, Tensor) else output.new_tensor(value, dtype=torch.float32)
        if operand.dtype not in FLOATS or not _dense_rows(operand):
            return None
        operands[name] = _full_rank(operand.expand(output.shape))
    return [(Kernel("arithmetic", operation=operation), operands)]


def _negate(output: Tensor, x: Tensor) -> Launches | None:
    return _arithmetic("multiply", output, x, -1)


def _power(output: Tensor, x: Tensor, exponent: float) -> Launches | None:
    return _arithmetic("multiply", output, x, x) if exponent == 2 else None


def _float_rows(**operands: Tensor) -> dict[str, Tensor] | None:
    """Returns the operands with four axes each, if all are floats in dense rows."""
    if all(x.dtype in FLOATS and x.dim() <= MAX_RANK and _dense_rows(x) for x in operands.values()):
        return {name: _full_rank(x) for name, x in operands.items()}
    return None


def _elementwise(function: str, output: Tensor, x: Tensor) -> Launches | None:
    operands = _float_rows(x=x, output=output)
    return [(Kernel("elementwise", function=function), operands)] if operands else None


def _gelu(output: Tensor, x: Tensor, approximate: str = "none") -> Launches | None:
    return _elementwise("gelu" if approximate == "none" else "gelu_tanh", output, x)


def _softplus(output: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> Launches | None:
    return _elementwise("softplus", output, x) if (beta, threshold) == (1, 20) else None


def _layer_norm(
    results: Sequence[Tensor],
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Launches | None:
    operands = _float_rows(x=x, output=results[0], mean=results[1], inverse=results[2])
    affine = {name: each for name, each in (("weight", weight), ("bias", bias)) if each is not None}
    if not operands or len(shape) != 1 or not all(map(_dense_rows, affine.values())):
        return None
    return [(Kernel("layer_norm", eps=eps), operands | affine)]


_OPERATIONS = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_FUNCTIONS = ("sigmoid", "silu", "tanh", "relu", "exp")
_CONSTANTS = ("zeros", "zeros_like", "new_zeros", "zero_", "ones", "ones_like", "new_ones", "fill_.Scalar")


MOVES: dict[str, Callable[..., Launches | None]] = {
    "aten::clone": _copy,
    "aten::_to_copy": _copy,
    "aten::lift_fresh": _copy,
    "aten::copy_": _copy_into,
    "aten::cat": _concatenate,
    "aten::stack": _stack,
    "aten::embedding": _embedding,
    "aten::index_select": _index_select,
    "aten::gather": _gather_columns,
    "aten::sum.dim_IntList": _sum,
    "aten::index.Tensor": _index,
    "aten::neg": _negate,
    "aten::pow.Tensor_Scalar": _power,
    "aten::gelu": _gelu,
    "aten::softplus": _softplus,
    "aten::native_layer_norm": _layer_norm,
    **{f"aten::{name}": _constant for name in _CONSTANTS},
    **{f"aten::{name}{suffix}": partial(_elementwise, name) for name in _FUNCTIONS for suffix in ("", "_")},
    **{
        f"aten::{name}{suffix}.Tensor": partial(_arithmetic, operation)
        for name, operation in _OPERATIONS.items()
        for suffix in ("", "_")
    },
}
