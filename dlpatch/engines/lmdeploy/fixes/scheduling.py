"""Mends the block manager of models with a sliding window."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.pack import pack


@pack.wrap(
    "lmdeploy.pytorch.paging.block_manager.window_block_manager:_num_blocks_to_drop",
    reason="For each block reserved ahead of a sequence, one that is still inside its sliding window is "
    "dropped, and the tokens go wrong.",
    remove_when="lmdeploy drops only the blocks before the window.",
)
def keep_window_blocks(original: Callable[[Any, int], int], seq: Any, window_size: int) -> int:
    before_window = (seq.num_history_ids - window_size - seq.num_ignored_history) // seq.block_size
    return max(0, min(original(seq, window_size), int(before_window)))
