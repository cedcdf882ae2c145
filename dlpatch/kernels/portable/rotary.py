"""Rotary embedding, of the query and the key in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded

__all__ = ["KERNELS"]


@triton.jit
def _rotate_heads(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, head: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.arange(0, WIDTH)[None, :]
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + PAIRS
    source, target = x + head.to(tl.int64) * head_stride, out + head * DIM
    inside = (head < HEADS) & (pair < PAIRS)
    a = tl.load(source + first, inside, 0.0).to(tl.float32)
    b = tl.load(source + second, inside, 0.0).to(tl.float32)
    tl.store(target + first, a * cos - b * sin, inside)
    tl.store(target + second, b * cos + a * sin, inside)
    if 2 * PAIRS < DIM:
        rest = 2 * PAIRS + tl.arange(0, REST)[None, :]
        is_kept = (head < HEADS) & (rest < DIM)
        tl.store(target + rest, tl.load(source + rest, is_kept), is_kept)


@triton.jit
def _rotate(
    query: tl.tensor, key: tl.tensor, cos: tl.tensor, sin: tl.tensor, new_query: tl.tensor,
    new_key: tl.tensor, query_token: tl.tensor, query_head: tl.tensor, key_token: tl.tensor,
    key_head: tl.tensor, cos_stride: tl.tensor, sin_stride: tl.tensor, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    c = tl.load(cos + token * cos_stride + pair, pair < PAIRS, 0.0).to(tl.float32)
    s = tl.load(sin + token * sin_stride + pair, pair < PAIRS, 0.0).to(tl.float32)
    _rotate_heads(
        query + token * query_token, new_query + token * (HEADS * DIM), c, s, head, query_head,
        HEADS, DIM, PAIRS, INTERLEAVED, WIDTH, REST,
    )  # fmt: skip
    _rotate_heads(
        key + token * key_token, new_key + token * (KEY_HEADS * DIM), c, s, head, key_head,
        KEY_HEADS, DIM, PAIRS, INTERLEAVED, WIDTH, REST,
    )  # fmt: skip


def _rotated(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, spec: contracts.RotarySpec
) -> tuple[Tensor, Tensor]:
    # New tensors cost no more traffic than the old ones, and stay right if the query is also the key.
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    heads, pairs = max(query.shape[1], key.shape[1]), spec.rotary_dim // 2
    if len(query) and heads:
        query, key, cos, sin = map(
            dense, (query, key, cos.expand(len(query), -1), sin.expand(len(query), -1))
        )
        rows = min(padded(heads), max(1, 2048 // padded(spec.head_dim)))
        _rotate[len(query), cdiv(heads, rows)](
            query, key, cos, sin, *results, *query.stride()[:2], *key.stride()[:2],
            cos.stride(0), sin.stride(0), query.shape[1], key.shape[1], spec.head_dim, pairs,
            spec.interleaved, rows, padded(pairs), padded(spec.head_dim - spec.rotary_dim),
        )  # fmt: skip
    return results


class Rotary(Portable, contracts.Rotary):
    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotated(query, key, cos, sin, self.spec)


class MultimodalRotary(Portable, contracts.MultimodalRotary):
    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotated(query, key, self.merge_axes(cos), self.merge_axes(sin), self.spec)


KERNELS = (Rotary, MultimodalRotary)
