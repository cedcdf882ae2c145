"""The scatter that writes the cache."""

from __future__ import annotations

import torch

from dlpatch.vendors.ascend.simulator.rules.rule import A2_A3, ONLY_310P, Call, OpRules, Source

__all__ = ["SCATTER"]

_FOLDER = "index/scatter_nd_update/op_host"
_ON_310P = (torch.float32, torch.float16, torch.bool)
_ELSEWHERE = (*_ON_310P, torch.bfloat16, torch.int64, torch.int8)


def _updates_fit(c: Call) -> bool:
    depth = c.indices.shape[-1]
    return bool(depth <= c.input.dim() and c.updates.shape == c.indices.shape[:-1] + c.input.shape[depth:])


SCATTER = OpRules(
    "npu_scatter_nd_update_",
    Source("hicann/ops-nn", "v8.5.0", f"{_FOLDER}/op_api/aclnn_scatter_nd_update.cpp"),
)
SCATTER.require("310P takes float16, float32 or bool", lambda c: c.input.dtype in _ON_310P, chips=ONLY_310P)
SCATTER.require(
    "the input must be a float of 16 or 32 bits, bool, int8 or int64",
    lambda c: c.input.dtype in _ELSEWHERE,
    chips=A2_A3,
)
SCATTER.require("updates must have the input's dtype", lambda c: c.updates.dtype == c.input.dtype)
SCATTER.require("indices must be int32 or int64", lambda c: c.indices.dtype in (torch.int32, torch.int64))
SCATTER.require(
    "updates must have the leading axes of indices, then the input's axes that those leave",
    _updates_fit,
    source=Source("hicann/ops-nn", "v8.5.0", f"{_FOLDER}/op_api/aclnn_scatter_nd.cpp"),
)
