"""Multimodal inputs: runs the encoder, places its output among the tokens, and gives positions in space."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean.sequences import ScheduledRequest

if TYPE_CHECKING:
    from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal
    from vllm.v1.core.sched.output import SchedulerOutput

__all__ = ["Images"]


class Images:
    """The encoder's outputs, which are kept for as long as the scheduler's encoder cache lists them."""

    def __init__(self, model: SupportsMultiModal, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._encoded: dict[str, Tensor] = {}

    def clear(self) -> None:
        self._encoded.clear()

    def encode(self, scheduled: SchedulerOutput, requests: list[ScheduledRequest]) -> None:
        """Drops the outputs that the scheduler has freed, and encodes the images that it has scheduled."""
        for identifier in scheduled.free_encoder_mm_hashes:
            self._encoded.pop(identifier, None)
        sent_again = compat.ENCODER_INPUT_UPDATES.read(scheduled, {})
        for sequence in (request.sequence for request in requests):
            for index in scheduled.scheduled_encoder_inputs.get(sequence.id, ()):
                image = sequence.images[index]
                data = sent_again.get(sequence.id, {}).get(index) or image.data
                ((_, _, inputs),) = group_and_batch_mm_kwargs([(image.modality, data)], device=self._device)
                (self._encoded[image.identifier],) = self._model.embed_multimodal(**inputs)

    def embed(self, requests: list[ScheduledRequest], tokens: Tensor) -> Tensor | None:
        """Returns the input of the first layer, or None if no token of the step stands for an image."""
        pieces = []
        is_image = torch.zeros(len(tokens), dtype=torch.bool)
        for request in requests:
            for image in request.sequence.images:
                placeholder = image.mm_position
                start = max(request.num_cached_tokens - placeholder.offset, 0)
                stop = min(request.kv_len - placeholder.offset, placeholder.length)
                if start < stop:
                    first, last = placeholder.get_embeds_indices_in_range(start, stop)
                    if first < last:
                        pieces.append(self._encoded[image.identifier][first:last])
                    row = request.first_row + placeholder.offset - request.num_cached_tokens
                    mask = True if placeholder.is_embed is None else placeholder.is_embed[start:stop]
                    is_image[row + start : row + stop] = mask
        if not pieces:
            return None
        embeddings: Tensor = self._model.embed_input_ids(
            tokens, pieces, is_multimodal=is_image.to(self._device)
        )
        return embeddings

    def positions(self, requests: list[ScheduledRequest]) -> Tensor:
        """Returns the positions for multimodal rotary embedding, [tokens, axes]."""
        columns = []
        for request in requests:
            sequence, start, stop = request.sequence, request.num_cached_tokens, request.kv_len
            if sequence.prompt_positions is None:
                prompt = sequence.tokens[: sequence.prompt_length]
                sequence.prompt_positions = cast("SupportsMRoPE", self._model).get_mrope_input_positions(
                    prompt, sequence.images
                )
            in_prompt, shift = sequence.prompt_positions
            after_prompt = np.arange(max(start, sequence.prompt_length), stop) + shift
            columns.append(in_prompt[:, start:stop].numpy())
            columns.append(np.broadcast_to(after_prompt, (len(in_prompt), len(after_prompt))))
        return torch.from_numpy(np.concatenate(columns, 1).T.copy()).to(self._device)
