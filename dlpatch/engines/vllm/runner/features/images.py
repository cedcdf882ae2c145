"""Multimodal inputs: running the encoder, placing its output among the tokens, and positions in space."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from dlpatch.engines.vllm.runner.sequences import Part

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class Images:
    """The encoder's outputs, kept for as long as the scheduler's encoder cache says."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._encoded: dict[str, Tensor] = {}

    def clear(self) -> None:
        self._encoded.clear()

    def encode(self, scheduled: SchedulerOutput, parts: list[Part]) -> None:
        for identifier in scheduled.free_encoder_mm_hashes:
            self._encoded.pop(identifier, None)
        # From 0.33 on, the scheduler may send an input again after it has let the worker drop it.
        resent = getattr(scheduled, "encoder_input_updates", {})
        for sequence in (part.sequence for part in parts):
            for index in scheduled.scheduled_encoder_inputs.get(sequence.id, ()):
                image = sequence.images[index]
                data = resent.get(sequence.id, {}).get(index) or image.data
                ((_, _, inputs),) = group_and_batch_mm_kwargs([(image.modality, data)], device=self._device)
                (self._encoded[image.identifier],) = self._model.embed_multimodal(**inputs)

    def embed(self, parts: list[Part], tokens: Tensor) -> Tensor | None:
        """The input of the first layer, or None if the step holds no part of any image."""
        pieces = []
        is_image = torch.zeros(len(tokens), dtype=torch.bool)
        for part in parts:
            for image in part.sequence.images:
                place = image.mm_position
                start = max(part.start - place.offset, 0)
                stop = min(part.start + len(part.tokens) - place.offset, place.length)
                if start < stop:
                    first, last = place.get_embeds_indices_in_range(start, stop)
                    if first < last:
                        pieces.append(self._encoded[image.identifier][first:last])
                    row = part.row + place.offset - part.start
                    filled = True if place.is_embed is None else place.is_embed[start:stop]
                    is_image[row + start : row + stop] = filled
        if not pieces:
            return None
        embedded: Tensor = self._model.embed_input_ids(
            tokens, pieces, is_multimodal=is_image.to(self._device)
        )
        return embedded

    def positions(self, parts: list[Part]) -> Tensor:
        """[tokens, axes], for multimodal rotary embedding."""
        columns = []
        for part in parts:
            sequence = part.sequence
            if sequence.prompt_positions is None:
                prompt = sequence.tokens[: sequence.prompt_length]
                sequence.prompt_positions = self._model.get_mrope_input_positions(prompt, sequence.images)
            known, shift = sequence.prompt_positions
            stop = part.start + len(part.tokens)
            later = np.arange(max(part.start, sequence.prompt_length), stop) + shift
            columns += [known[:, part.start : stop].numpy(), np.broadcast_to(later, (len(known), len(later)))]
        return torch.from_numpy(np.concatenate(columns, 1).T.copy()).to(self._device)
