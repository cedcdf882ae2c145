"""The models in whose decoder the tokens of an image see each other.

SGLang gives them a mask only on a few of its own attention backends, and only for images that no chunk cuts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.spans import ImageAttention, ImageRun, image_runs
from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.req_types import MultimodalInputs
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

__all__ = ["ImageSpans", "has_spans", "spans_of"]

#: Takes a layer's output and query, its two caches and its batch, and returns the output.
_Overlay = Callable[[Tensor, Tensor, Tensor, Tensor, Batch], Tensor]


def _in_every_layer(config: ModelConfig) -> bool:
    return bool(config.hf_config.model_type == "gemma3")


def has_spans(config: ModelConfig) -> bool:
    """Says whether the tokens of an image see each other. Gemma 4 has a field for it."""
    by_field = getattr(config.hf_text_config, "use_bidirectional_attention", None) == "vision"
    return bool(config.is_multimodal) and (by_field or _in_every_layer(config))


def spans_of(media: MultimodalInputs | None) -> list[tuple[int, int]]:
    """Returns the start and the stop of each image of a prompt, and of each frame of its videos."""
    items = [item for item in media.mm_items if not item.is_audio()] if media else []
    return sorted((first, last + 1) for item in items for first, last in item.offsets)


class ImageSpans:
    """Holds the images of the current prefill for the attention layers of one model."""

    def __init__(self, config: ModelConfig, context: Context) -> None:
        self._config, self._context, self._has_spans = config, context, has_spans(config)
        self._runs: tuple[ImageRun, ...] = ()

    def begin_step(self, step: ForwardBatch, batch: Batch) -> None:
        media = step.mm_inputs if self._has_spans and not batch.is_decode else None
        self._runs = image_runs(batch.query_lens, batch.kv_lens, map(spans_of, media)) if media else ()

    def overlay(self, spec: Any, *, has_int8_cache: bool) -> _Overlay | None:
        """Returns what follows the causal attention of a layer with this spec, if anything does."""
        if not (self._has_spans and (_in_every_layer(self._config) or spec.sliding_window)):
            return None
        if has_int8_cache:
            SUPPORT.refuse_op(f"{contracts.SpanAttention.name} over an int8 cache")
        attend = ImageAttention(self._context, spec)

        def overlay(output: Tensor, query: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
            # A step in a graph does not pass `begin_step`.
            return output if batch.is_decode else attend(output, query, keys, values, batch, self._runs)

        return overlay
