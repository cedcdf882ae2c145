"""Multimodal rotary embedding whose position axes take turns, as in Qwen3-VL and Qwen3.5.

Each pair gets its own axis's angle here, once a step. So the op `rotary` serves, and no kernel knows of axes.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["InterleavedAxes"]


class InterleavedAxes:
    """The axes take turns until each later one has had its section. The first has the remaining pairs."""

    def __init__(self, sections: Sequence[int], device: torch.device) -> None:
        count = len(sections)
        axes = [
            pair % count if pair // count < sections[pair % count] else 0 for pair in range(sum(sections))
        ]
        self._axis_of_column = torch.tensor(axes * 2, device=device)

    def angles(self, table: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """Returns cos and sin for positions [axes, tokens]. A row of `table` has cosines, then sines."""
        return tuple(table.gather(0, positions.T.index_select(1, self._axis_of_column)).chunk(2, -1))
