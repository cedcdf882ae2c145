"""Makes a prompt's tokens and pixels with the checkpoint's own processor, as transformers does.

For these models, lmdeploy composes the prompt itself or expects another processor, and takes no videos.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lmdeploy.model import HFChatTemplate
from lmdeploy.vl.constants import IMAGE_TOKEN, Modality
from lmdeploy.vl.model.preprocess_utils import get_mm_items_offset, get_override_size
from torch import Tensor

if TYPE_CHECKING:
    from lmdeploy.vl.model.base import VisionModel

__all__ = ["use_own_processor", "with_one_text"]

_KINDS = ("image", "video")
_Span = tuple[int, int]
#: Takes the processor, its output, the items and the runs of their tokens. Describes each run.
_Cut = Callable[[Any, Mapping[str, Any], list[Any], list[_Span]], Iterator[dict[str, Any]]]


def _tiles(processor: Any, made: Mapping[str, Any], items: list[Any], runs: list[_Span]) -> Iterator[Any]:
    """Each tile of an image, or frame of a video, becomes the same number of tokens."""
    counts = [(stop - start) // processor.image_seq_length for start, stop in runs]
    for (start, _), pixels in zip(runs, made["pixel_values"].split(counts), strict=True):
        yield {"pixel_values": pixels.clone(), "offset": start}


def _whole(processor: Any, made: Mapping[str, Any], items: list[Any], runs: list[_Span]) -> Iterator[Any]:
    for (start, _), pixels in zip(runs, made["pixel_values"].split(1), strict=True):
        yield {"pixel_values": pixels.clone(), "offset": start}


def _crops(processor: Any, made: Mapping[str, Any], items: list[Any], runs: list[_Span]) -> Iterator[Any]:
    """LLaVA-NeXT's processor pads all images to the same number of crops."""
    from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

    layouts = processor.image_processor.image_grid_pinpoints
    for part, size in zip(_whole(processor, made, items, runs), made["image_sizes"], strict=True):
        count = image_size_to_num_patches(size, layouts, part["pixel_values"].shape[-1])
        yield part | {"pixel_values": part["pixel_values"][:, :count], "image_sizes": size[None]}


def _grids(made: Mapping[str, Any], kind: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the patches and the grid of each item of this kind."""
    pixels = made.get("pixel_values" if kind == "image" else "pixel_values_videos")
    if pixels is not None:
        grids = made[f"{kind}_grid_thw"]
        yield from zip(pixels.split(grids.prod(1).tolist()), grids, strict=True)


def _frames(processor: Any, made: Mapping[str, Any], items: list[Any], runs: list[_Span]) -> Iterator[Any]:
    """GLM-4V takes each frame of a video as an image."""
    sources = {kind: _grids(made, kind) for kind in _KINDS}
    frames = [
        {"pixel_values": frame.clone(), "image_grid_thw": torch.tensor([1, *grid[1:]])}
        for pixels, grid in (next(sources[kind]) for kind, *_ in items)
        for frame in pixels.chunk(int(grid[0]))
    ]
    return (frame | {"offset": run} for frame, run in zip(frames, runs, strict=True))


def _clips(processor: Any, made: Mapping[str, Any], items: list[Any], runs: list[_Span]) -> Iterator[Any]:
    """Kimi cuts a video into clips of a few frames."""
    sources, size = (
        {kind: _grids(made, kind) for kind in _KINDS},
        processor.video_processor.temporal_patch_size,
    )
    clips = [
        next(sources[kind])
        for kind, data, _ in items
        for _ in range(0, len(data) if kind == "video" else 1, size)
    ]
    for (pixels, grid), run in zip(clips, runs, strict=True):
        yield {"pixel_values": pixels.clone(), "grid_thws": grid[None], "offset": run}


# By the processor's class. Kimi's publisher has another, which lmdeploy handles itself.
_CUTS: dict[str, _Cut] = {
    "Gemma3Processor": _tiles,
    "InternVLProcessor": _tiles,
    "LlavaProcessor": _whole,
    "LlavaNextProcessor": _crops,
    "Glm4vProcessor": _frames,
    "Kimi_K25Processor": _clips,
}


def _with_images_in_place(message: dict[str, Any]) -> dict[str, Any]:
    """lmdeploy lets a text mark the places of its message's images."""
    parts = message["content"]
    if not isinstance(parts, list) or not any(IMAGE_TOKEN in part.get("text", "") for part in parts):
        return message
    images, placed = [part for part in parts if part["type"] == "image"], []
    if len(images) != sum(part.get("text", "").count(IMAGE_TOKEN) for part in parts):
        raise ValueError(f"A message that has {IMAGE_TOKEN} must have it once for each of its images.")
    for part in parts:
        if part["type"] == "text":
            first, *others = ({"type": "text", "text": text} for text in part["text"].split(IMAGE_TOKEN))
            placed += [first, *(each for text in others for each in (images.pop(0), text))]
        elif part["type"] != "image":
            placed.append(part)
    return message | {"content": placed}


def with_one_text(message: dict[str, Any]) -> dict[str, Any]:
    """Joins the parts of a message into a text that marks the place of each image."""
    if message["role"] in ("preprocess", "forward") or not isinstance(message["content"], list):
        return message
    parts = _with_images_in_place(message)["content"]
    texts = (IMAGE_TOKEN if part["type"] == "image" else part["text"] for part in parts)
    return message | {"content": "".join(texts)}


def _expanded(prompt: list[int], token: int, counts: list[int]) -> tuple[Tensor, list[_Span]]:
    """Repeats each image's token in a prompt that the client has composed."""
    if prompt.count(token) != len(counts):
        raise ValueError(f"The prompt must have the token {token} once for each of its {len(counts)} images.")
    token_ids: list[int] = []
    runs: list[_Span] = []
    left = iter(counts)
    for given in prompt:
        start = len(token_ids)
        token_ids += [given] * (next(left) if given == token else 1)
        runs += [(start, len(token_ids))] * (given == token)
    return torch.tensor(token_ids), runs


class _OwnProcessor:
    def __init__(self, model: VisionModel, cut: _Cut) -> None:
        self._model, self._cut, self._processor = model, cut, vars(model)["processor"]
        self._engines_prompt = model.get_input_prompt

    def get_input_prompt(self, messages: list[dict[str, Any]], chat_template: Any, **options: Any) -> Any:
        if not self._model.has_input_ids(messages):
            messages = list(map(_with_images_in_place, messages))
            if not isinstance(chat_template, HFChatTemplate):
                messages = list(map(self._as_text, messages))
        return self._engines_prompt(messages, chat_template, **options)

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """lmdeploy's own chat templates know no images."""
        if not isinstance(parts := message["content"], list):
            return message
        texts = (
            part["text"] if part["type"] == "text" else f"{self._placeholder(part['type'])}\n"
            for part in parts
        )
        return message | {"content": "".join(texts)}

    def preprocess(
        self, messages: list[Any], input_prompt: str | list[int], mm_processor_kwargs: Any = None
    ) -> dict[str, Any]:
        model, processor = self._model, self._processor
        items = [(Modality(kind).value, *rest) for kind, *rest in model.collect_multimodal_items(messages)]
        # For a prompt of token ids, the processor only has to tell how many tokens each image takes.
        placeholders = (self._placeholder(kind) for kind, *_ in items)
        text = input_prompt if isinstance(input_prompt, str) else " ".join(placeholders)
        made = processor(
            text=[text],
            add_special_tokens=not text.startswith(processor.tokenizer.bos_token or ()),
            return_tensors="pt",
            **self._arguments(items, mm_processor_kwargs or {}),
        )
        # The tower's output overwrites either token, and the models look for only this one.
        token_ids, token = made["input_ids"][0], model.image_token_id
        if "pixel_values_videos" in made:
            token_ids[token_ids == processor.video_token_id] = token
        runs = get_mm_items_offset(token_ids, token)
        if not isinstance(input_prompt, str):
            token_ids, runs = _expanded(input_prompt, token, [stop - start for start, stop in runs])
        parts = list(self._cut(processor, made, items, runs))
        for part, (start, stop) in zip(parts, runs, strict=True):
            part["pixel_values"] = part["pixel_values"].to(model.mm_feature_dtype)
            part |= {"modality": Modality.IMAGE, "image_token_id": token, "image_tokens": stop - start}
        return {"input_ids": token_ids.tolist(), "multimodal": parts}

    def _placeholder(self, kind: str) -> str:
        if kind != "image":
            raise ValueError("Media other than images need messages and the checkpoint's own chat template.")
        return str(self._processor.image_token)

    def _arguments(self, items: list[Any], wishes: Mapping[str, Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for kind, data, details in items:
            if (part := vars(self._processor).get(f"{kind}_processor")) is None:
                raise ValueError(f"This model takes no {kind} input.")
            arguments.setdefault(f"{kind}s", []).append(data)
            options = arguments.setdefault(f"{kind}s_kwargs", {})
            if size := get_override_size(part, wishes.get(kind), kind):
                options["size"] = size
            if kind == "video":
                # lmdeploy has chosen the frames already.
                options["do_sample_frames"] = False
                options.setdefault("video_metadata", []).append(details["video_metadata"])
        return arguments


def use_own_processor(model: VisionModel) -> None:
    """Changes lmdeploy's front end for a model, if it is one of those that need it."""
    if cut := _CUTS.get(type(vars(model).get("processor")).__name__):
        own = _OwnProcessor(model, cut)
        model.get_input_prompt, model.preprocess = own.get_input_prompt, own.preprocess
