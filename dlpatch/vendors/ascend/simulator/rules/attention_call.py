"""One call of any of the three attention ops, in the terms that CANN's tiling uses."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.rules.rule import Call, OpRules, Source

__all__ = ["Attention", "Path", "in_8_3", "in_8_5", "require_shapes"]

#: The axis of the heads, and that of the tokens. BSH has its heads within the last axis.
_AXES = {"TND": (1, 0), "BSND": (2, 1), "BNSD": (1, 2), "BSH": (None, 1)}
_TILED_MASK = (2048, 2048)


def in_8_3(op: str, file: str) -> Source:
    """The repository's first commit, whose version is a build of 8.3."""
    return Source("hicann/ops-transformer", "b122ed2", f"attention/{op}/op_host/{file}")


def in_8_5(op: str, file: str) -> Source:
    """A commit whose version is 8.5.0."""
    return Source("ChunnX/ops-transformer", "334b050", f"attention/{op}/op_host/{file}")


class Attention:
    """The sizes of a call. Any other attribute is the call's own."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.layout: str = call.input_layout
        self.heads: int = call.num_heads
        self.kv_heads: int = call.num_key_value_heads or call.num_heads
        self.paged = call.block_table is not None
        self.masked = call.atten_mask is not None
        self.roped = call.query_rope is not None
        self.has_int8_cache = call.key.dtype is torch.int8
        self.mode: int = call.sparse_mode or 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    @classmethod
    def of(cls, call: Call) -> Attention:
        found: Attention = call.attention or vars(call).setdefault("attention", cls(call))
        return found

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def has_heads(self, tensor: Tensor, heads: int) -> bool:
        axis = _AXES[self.layout][0]
        if tensor.dim() != len(self.layout):
            return False
        return tensor.shape[-1] % heads == 0 if axis is None else tensor.shape[axis] == heads

    def query_size(self, tensor: Tensor) -> int:
        return tensor.shape[-1] // (self.heads if self.layout == "BSH" else 1)

    def kv_size(self, tensor: Tensor) -> int:
        return tensor.shape[-1] // (self.kv_heads if self.paged or self.layout == "BSH" else 1)

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """The head sizes of query, key and value."""
        return self.query_size(self.query), self.kv_size(self.key), self.kv_size(self.value)

    @property
    def queries(self) -> int:
        """The length of the query's token axis."""
        return int(self.query.shape[_AXES[self.layout][1]])

    @property
    def keys(self) -> int:
        """The most keys that the tensors have room for in a sequence."""
        if self.paged:
            return int(self.block_table.shape[1] * self.block_size)
        return int(self.key.shape[_AXES[self.layout][1]])

    @property
    def batch(self) -> int:
        return len(self.actual_seq_lengths) if self.layout == "TND" else len(self.query)

    @property
    def given_kv_lens(self) -> list[int]:
        # Only the decode op lacks the argument, and it takes the keys' lengths under the other name.
        name = (
            "actual_seq_lengths_kv" if "actual_seq_lengths_kv" in vars(self._call) else "actual_seq_lengths"
        )
        return list(getattr(self, name) or ())

    @cached_property
    def query_lens(self) -> list[int]:
        return _steps(self.actual_seq_lengths) if self.layout == "TND" else [self.queries] * self.batch

    @cached_property
    def kv_lens(self) -> list[int]:
        given = self.given_kv_lens or [self.keys]
        if self.layout == "TND" and not self.paged:
            return _steps(given)
        return given * self.batch if len(given) == 1 else given[: self.batch]

    @property
    def has_tiled_mask(self) -> bool:
        mask = self.atten_mask
        return self.masked and mask.shape[-2:] == _TILED_MASK and all(size == 1 for size in mask.shape[:-2])


def _steps(ends: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise([0, *ends])]


class Path:
    """Adds to an op the rules of one path through its tiling. They judge only the calls that take it."""

    def __init__(self, op: OpRules, source: Source, takes: Callable[[Attention], bool] | None = None) -> None:
        self._op, self._source, self._takes = op, source, takes

    def require(self, text: str, holds: Callable[[Attention], object], **scope: Any) -> None:
        def judge(call: Call) -> object:
            attention = Attention.of(call)
            return (self._takes is not None and not self._takes(attention)) or holds(attention)

        self._op.require(text, judge, **{"source": self._source, **scope})


def require_shapes(path: Path, takes_int8: bool = False) -> None:
    """Adds the rules that every path has in some words, and after which the sizes can be read."""
    path.require("there are rules for the layouts TND, BSH, BSND and BNSD only", lambda a: a.layout in _AXES)
    path.require(
        "query, key and value must all be float16 or all bfloat16",
        lambda a: (
            a.query.dtype in (torch.float16, torch.bfloat16)
            and a.key.dtype
            == a.value.dtype
            == (torch.int8 if takes_int8 and a.has_int8_cache else a.query.dtype)
        ),
    )
    path.require("num_heads must be positive", lambda a: a.heads > 0 and a.kv_heads > 0)
    path.require("query must have num_heads heads in its layout", lambda a: a.has_heads(a.query, a.heads))
    path.require("num_heads must be a multiple of num_key_value_heads", lambda a: a.heads % a.kv_heads == 0)
    path.require(
        "key and value must have num_key_value_heads heads in the layout",
        lambda a: a.paged or (a.has_heads(a.key, a.kv_heads) and a.has_heads(a.value, a.kv_heads)),
    )
    path.require(
        "a cache must be [blocks, block_size, heads * size]",
        lambda a: (
            not a.paged
            or (a.key.dim() == 3 and a.key.shape[1] == a.block_size and a.key.shape[2] % a.kv_heads == 0)
        ),
    )
    path.require("key and value must have the same tokens", lambda a: a.key.shape[:-1] == a.value.shape[:-1])
    path.require(
        "query and key must have one head size, up to 512", lambda a: a.sizes[0] == a.sizes[1] <= 512
    )
    path.require(
        "TND needs as many key lengths as query lengths",
        lambda a: a.layout != "TND" or 0 < len(a.actual_seq_lengths or ()) == len(a.given_kv_lens),
    )
    path.require(
        "actual_seq_lengths must be cumulative and end at the last query",
        lambda a: a.layout != "TND" or (min(a.query_lens) >= 0 and sum(a.query_lens) == a.queries),
    )
    path.require(
        "block_table must be int32 with a row for each sequence, and come with the key lengths",
        lambda a: (
            not a.paged
            or (
                (a.block_table.dtype, a.block_table.dim(), len(a.block_table)) == (torch.int32, 2, a.batch)
                and a.given_kv_lens
            )
        ),
    )
    path.require(
        "query and key must have the same sequences",
        lambda a: len(a.kv_lens) == a.batch and (a.paged or a.layout == "TND" or len(a.key) == a.batch),
    )
    path.require(
        "actual_seq_lengths_kv must be cumulative and end at the last key",
        lambda a: a.paged or a.layout != "TND" or (min(a.kv_lens) >= 0 and sum(a.kv_lens) == a.keys),
    )
    path.require(
        "key or block_table is too narrow for the key lengths",
        lambda a: all(0 <= length <= a.keys for length in a.kv_lens),
    )
    path.require(
        "atten_mask must be bool or 8-bit",
        lambda a: not a.masked or a.atten_mask.dtype in (torch.bool, torch.int8, torch.uint8),
    )
