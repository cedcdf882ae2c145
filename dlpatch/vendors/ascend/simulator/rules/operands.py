"""What the rules of the ops other than attention share: their sources, and tests of tensors."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.rules.rule import ONLY_310P, OpRules, Source

__all__ = [
    "FLOATS",
    "HALVES",
    "dtype_of",
    "has_one_dtype",
    "is_dense_or_transposed",
    "ops_nn",
    "ops_transformer",
    "require_floats",
]

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
_DTYPES: dict[object, torch.dtype] = {
    None: torch.int8,
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    15: torch.bfloat16,
}


def dtype_of(declared: object) -> object:
    """Returns the dtype of a quantised op's result. Newer schemas declare it as its number."""
    return _DTYPES.get(declared, declared)


def ops_nn(file: str, tag: str = "v8.5.0") -> Source:
    return Source("hicann/ops-nn", tag, file)


def ops_transformer(file: str) -> Source:
    """Names a file of November 2025, between CANN 8.3 and 8.5."""
    return Source("hicann/ops-transformer", "c29bc10", file)


def has_one_dtype(allowed: Collection[torch.dtype], *tensors: Tensor | None) -> bool:
    found = {tensor.dtype for tensor in tensors if tensor is not None}
    return len(found) <= 1 and found <= set(allowed)


def is_dense_or_transposed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.mT.is_contiguous()


def require_floats(op: OpRules, *names: str, allowed: tuple[torch.dtype, ...] = FLOATS) -> None:
    """Requires that these arguments share one of the allowed dtypes. No op on 310P has bfloat16."""
    dtypes = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
    op.require(
        f"{', '.join(names)} must have one dtype out of {dtypes}",
        lambda call: has_one_dtype(allowed, *(getattr(call, name) for name in names)),
    )
    op.require(
        "there is no bfloat16",
        lambda call: getattr(call, names[0]).dtype is not torch.bfloat16,
        chips=ONLY_310P,
    )
