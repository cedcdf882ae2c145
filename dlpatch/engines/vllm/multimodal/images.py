"""A decoder's attention where the tokens of an image also see the later ones."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context

from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.layers.spans import ImageAttention, ImageRun, image_runs
from dlpatch.engines.vllm.multimodal.options import has_bidirectional_images, sees_whole_prompt
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.contracts import AttentionSpec

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata

__all__ = ["RUNS", "ImageRuns", "within_images"]

#: The key under which the `Batch.memo` of a step's first group has its `ImageRun`s.
RUNS = "image_runs"


def within_images(layer: Layer, spec: object, is_plain: bool) -> Callable[..., Tensor] | None:
    """Returns what corrects a layer's causal output for the tokens of images, or None if they are causal too.

    `is_plain` says that the layer's attention has no variant, and its cache the model's dtype.
    """
    model = get_current_vllm_config().model_config
    if not has_bidirectional_images(model) or not layer.module.use_mm_prefix:
        return None
    if not is_plain or not isinstance(spec, AttentionSpec):
        SUPPORT.refuse_op("attention within images beside sinks, ALiBi, chunks or an int8 cache", layer.name)
    # Gemma 4's full layers are causal, of which not every release and backend tells the layer.
    if vars(model.hf_text_config).get("use_bidirectional_attention") == "vision" and not spec.sliding_window:
        return None
    attend = ImageAttention(layer.context, spec)

    def correct(
        output: Tensor, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        runs = get_forward_context().attn_metadata.memo.get(RUNS, ())
        return attend(output, query, key_cache, value_cache, batch, runs)

    return correct


class ImageRuns:
    """Finds the tokens of a step that see later ones."""

    def __init__(self, model: Any, model_state: object, config: ModelConfig) -> None:
        if any(cls.__name__ == "PrefixLMMixin" for cls in type(model_state).__mro__):
            SUPPORT.refuse_op("attention within blocks of text that a request chooses")
        self._sees_whole_prompt = sees_whole_prompt(config)
        # Otherwise vLLM leaves out an image that is longer than the window, which transformers does not.
        model.mm_prefix_clamp_sliding_window = True

    def __call__(self, step: CommonAttentionMetadata, prompt_lens: list[int]) -> tuple[ImageRun, ...]:
        if not (by_request := step.mm_req_doc_ranges):
            return ()
        # vLLM's ranges include their last token.
        ranges = [
            [(first, last + 1) for first, last in by_request.get(row, ())] for row in range(len(prompt_lens))
        ]
        if self._sees_whole_prompt:
            ranges = [images and [(0, length)] for images, length in zip(ranges, prompt_lens, strict=True)]
        query_lens = [stop - start for start, stop in pairwise(step.query_start_loc_cpu.tolist())]
        return image_runs(query_lens, step.seq_lens_cpu_upper_bound.tolist(), ranges)
