"""Tells what kind of thing a tensor is, by the words that checkpoints and engines commonly use for it."""

from __future__ import annotations

import re

__all__ = ["decoder_layer", "is_embedding", "is_head", "is_in_tower", "numbered_part"]

_TOWER = re.compile(
    r"(?<![a-z])(vision|visual|vit|vpm|img|image|video|audio|speech|sound|projector|resampler)(?![a-z])"
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d+)\.")
_NUMBERED = re.compile(r".*?\.\d+\.")
_HEAD = re.compile(r"(^|\.)(lm_head|output|output_layer|embed_out)\.weight$")
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|tok_embeddings|word_embeddings|wte|embed_in|embeddings?)\.weight$"
)


def is_in_tower(name: str) -> bool:
    """Tells whether the name belongs to the encoder of images or sound, or to its projector."""
    return bool(_TOWER.search(name))


def decoder_layer(name: str) -> int | None:
    """Returns the number of the language model's layer that holds the tensor, if one does."""
    match = _LAYER.search(name)
    return int(match[1]) if match and not is_in_tower(name[: match.end()]) else None


def numbered_part(name: str) -> str | None:
    """Returns the outermost numbered module in the name, such as `visual.blocks.3.`."""
    match = _NUMBERED.match(name)
    return match[0] if match else None


def is_head(name: str) -> bool:
    """Tells whether this is the weight that turns hidden states into logits."""
    return bool(_HEAD.search(name)) and not is_in_tower(name) and not numbered_part(name)


def is_embedding(name: str) -> bool:
    """Tells whether this is the embedding of the tokens."""
    return bool(_EMBEDDING.search(name)) and not is_in_tower(name) and not numbered_part(name)
