"""Which column of a request's block table holds its recurrent state, and which gets the next ones.

It does not import vLLM. No state is ever copied: a row reads where the last accepted token wrote.
"""

from __future__ import annotations

__all__ = ["StateColumns"]


class StateColumns:
    """The columns of all requests, by their index in the runner.

    With prefix caching, vLLM takes column n for the state after n + 1 whole blocks. Without it,
    `block_size` is None. After the column of a step's last token, there is one more for each draft.
    """

    def __init__(self, block_size: int | None) -> None:
        self._block_size = block_size
        #: The column of the state after each number of tokens that the request's last step could leave.
        self._left: dict[int, dict[int, int]] = {}

    def begin(self, request: int, cached: int) -> None:
        """Call it for a new request, and for one that comes back after a preemption."""
        self._left[request] = {cached: self._column(cached)}

    def whole(self, request: int, cached: int, new: int) -> tuple[list[int], list[int]]:
        """Returns the column that one row of `new` tokens reads, and the one that it writes."""
        read, self._left[request] = self._left[request][cached], {cached + new: self._column(cached + new)}
        return [read], [self._column(cached + new)]

    def chain(self, request: int, cached: int, new: int, drafts: int) -> tuple[list[int], list[int]]:
        """Returns the columns that a row for each token reads and writes. The last tokens are drafts."""
        read, lengths, base = (
            self._left[request][cached],
            range(cached + 1, cached + new + 1),
            self._column(cached + new),
        )
        left = {n: self._column(n) for n in lengths if self._block_size and n % self._block_size == 0}
        free = (column for column in range(base, base + new) if column not in left.values())
        # vLLM looks in the first column for the state at the end of a prompt.
        for length in (cached + new - drafts, *lengths):
            if length not in left:
                left[length] = next(free)
        self._left[request], writes = left, [left[length] for length in lengths]
        return [read, *writes[:-1]], writes

    def _column(self, length: int) -> int:
        return max(length - 1, 0) // self._block_size if self._block_size else 0
