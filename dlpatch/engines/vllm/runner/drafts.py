"""The lengths of the sequences in each of a drafter's passes. vLLM's own on the host are upper bounds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dlpatch.engines.vllm.runner.lengths import ExactLengths

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.worker.gpu.input_batch import InputBatch

__all__ = ["DraftPasses"]


class DraftPasses:
    """The passes that follow one step of the target. `step` is None in a step without requests."""

    def __init__(self, step: InputBatch | None, lengths: ExactLengths) -> None:
        self._step, self._lengths = step, lengths
        self._is_first = True
        self._of_modules: list[int] | None = None

    def kv_lens(self, metadata: CommonAttentionMetadata, is_dflash: bool, advances: bool = True) -> list[int]:
        kv_lens = metadata.seq_lens_cpu_upper_bound.numpy()
        # A drafter's first pass reads all that the target has read. Only DFlash's does not.
        if self._step and (is_dflash or not self._is_first):
            kv_lens = kv_lens[: self._step.num_reqs] - self._lengths.rejected(self._step)
            # Gemma 4's assistant adds nothing to the cache, but vLLM counts a token for it.
            kv_lens = kv_lens if advances else (kv_lens - 1).clip(min=1)
        self._is_first = False
        return list(kv_lens.tolist())

    def kv_lens_of_modules(self, metadata: CommonAttentionMetadata) -> list[int]:
        """All MTP modules of a step read the same rows. How far those reach back, only the device knows."""
        if self._of_modules is None:
            has_drafts = self._step and self._step.num_draft_tokens
            self._of_modules = (
                metadata.seq_lens if has_drafts else metadata.seq_lens_cpu_upper_bound
            ).tolist()
        return self._of_modules
