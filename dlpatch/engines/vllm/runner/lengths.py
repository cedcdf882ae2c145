"""The exact lengths of requests under speculation, where vLLM's host knows only upper bounds.

Kernels take lengths on the host. So a step with drafts reads the device's count once, after it has sampled.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.states import RequestState

__all__ = ["ExactLengths"]


class ExactLengths:
    """The host's copy of how many tokens each request has in the cache."""

    def __init__(self, states: RequestState) -> None:
        self._states = states
        self._cached: NDArray[np.int32] | None = None

    def forget(self) -> None:
        """Call it when the device's count changes."""
        self._cached = None

    def correct(self, request_ids: list[str]) -> None:
        """Lowers the host's bounds for these requests, which have run before, to the truth."""
        if indices := [self._states.req_id_to_index[request_id] for request_id in request_ids]:
            self._states.num_computed_tokens_np[indices] = self._read()[indices]

    def rejected(self, step: InputBatch) -> NDArray[np.int32]:
        """Returns how many drafts of each request were rejected in a step that has sampled."""
        lengths: NDArray[np.int32] = step.num_computed_tokens_np + step.num_scheduled_tokens
        return lengths - (self._read()[step.idx_mapping_np] if step.num_draft_tokens else lengths)

    def _read(self) -> NDArray[np.int32]:
        if self._cached is None:
            self._cached = self._states.num_computed_tokens.gpu.to("cpu", copy=True).numpy()
        return self._cached
