"""What the attention kernels of every chip ask about a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.attention import AttentionSpec, LatentAttentionSpec
from dlpatch.vendors.ascend.kernels.support import attention_bounds, first_violation

__all__ = [
    "aligned",
    "beyond_limits",
    "equal_runs",
    "head_rules",
    "hidden_keys",
    "joined",
    "latent_rules",
    "padded_heads",
    "size_rule",
    "visible_blocks",
    "window_of",
]

_MAX_HEADS = 256
_MAX_HEAD_SIZE = 256
#: The most values that a token has in one cache.
_MAX_ROW = 65535


def aligned(size: int) -> int:
    """Returns the next head size that the ops take."""
    return size + -size % 16


def size_rule(heads: int, size: int) -> tuple[bool, str]:
    if heads > _MAX_HEADS:
        return False, f"at most {_MAX_HEADS} heads"
    fits = size % 16 == 0 and size <= _MAX_HEAD_SIZE
    return fits, f"a head size that is a multiple of 16 up to {_MAX_HEAD_SIZE}, not {size}"


def head_rules(spec: AttentionSpec, group: int) -> list[tuple[bool, str]]:
    return [
        size_rule(spec.heads, spec.head_dim),
        (spec.heads <= group * spec.kv_heads, f"at most {group} query heads to a key head"),
        (spec.kv_heads * spec.head_dim <= _MAX_ROW, f"at most {_MAX_ROW} cached values a token"),
        (not spec.soft_cap, "no soft cap"),
    ]


def latent_rules(spec: LatentAttentionSpec) -> list[tuple[bool, str]]:
    sizes = spec.latent_dim, spec.rope_dim
    return [
        (sizes == (512, 64), f"latent and rope sizes (512, 64), not {sizes}"),
        (spec.heads in (1, 2, 4, 8, 16, 32, 64, 128), f"a power of two up to 128 heads, not {spec.heads}"),
    ]


def padded_heads(size: int, *tensors: Tensor) -> list[Tensor]:
    """Widens each head with zeros, which change no score."""
    return [x if x.shape[-1] == size else pad(x, (0, size - x.shape[-1])) for x in tensors]


def _longest(batch: Batch, block_size: int) -> int:
    """Returns the longest context. For a graph, that is all that its table holds."""
    if "longest" not in batch.memo:
        batch.memo["longest"] = (
            batch.block_table.shape[1] * block_size if batch.static else max(batch.kv_lens)
        )
    return int(batch.memo["longest"])


def window_of(spec: AttentionSpec, batch: Batch, block_size: int) -> int | None:
    """Returns the sliding window, if it can hide a token in this step."""
    window = spec.sliding_window
    return window if window and _longest(batch, block_size) > window else None


def beyond_limits(batch: Batch, paged: Tensor) -> str | None:
    """Returns why the chip's attention ops cannot run this step."""
    bounds, block_size = attention_bounds(), paged.shape[1]
    return first_violation(
        (block_size in bounds.block_sizes, "a block size that this card does not take"),
        (
            _longest(batch, block_size) <= bounds.max_context,
            f"a context of more than {bounds.max_context} tokens",
        ),
    )


def hidden_keys(rows: Batch, window: int | None, block_size: int) -> Tensor:
    """Returns a mask over the whole table of a decode with trees, [rows, 1, keys]. It has the window too."""
    if (name := ("hidden keys", window)) not in rows.memo:
        assert rows.tree_mask is not None
        recent, lengths, room = (
            rows.tree_mask,
            rows.device_kv_lens[:, None],
            rows.block_table.shape[1] * block_size,
        )
        places = lengths - 1 - torch.arange(recent.shape[1], dtype=torch.int32, device=recent.device)
        # One more column takes the places before a sequence's start.
        hidden = recent.new_zeros(len(rows), room + 1)
        if window:
            first = lengths - window - recent.sum(1, keepdim=True, dtype=torch.int32)
            hidden = torch.arange(room + 1, dtype=torch.int32, device=recent.device) < first
            recent = recent | ((~recent).float().cumsum(1) > window)
        hidden.scatter_(1, places.where(places >= 0, room).long(), recent)
        rows.memo[name] = hidden[:, None, :room].contiguous()
    mask: Tensor = rows.memo[name]
    return mask


def visible_blocks(new: int, total: int, window: int | None, block_size: int) -> slice:
    """Returns the columns of a sequence's table that hold the keys which its `new` last tokens see."""
    first = max(0, total - new - window + 1) if window else 0
    return slice(first // block_size, -(-total // block_size))


def equal_runs(lengths: Sequence[int], most: int) -> Iterator[tuple[slice, slice]]:
    """Yields up to `most` neighbouring sequences of one length, and their tokens. Empty ones are left out."""
    first = start = 0
    for length, run in groupby(lengths):
        end = first + len(list(run))
        while first < end:
            count = min(most, end - first)
            if length:
                yield slice(first, first + count), slice(start, start + count * length)
            first, start = first + count, start + count * length


def joined(results: list[Tensor]) -> Tensor:
    return results[0] if len(results) == 1 else torch.cat(results)
