"""Makes prompts. They are prose, because a trained model attends to random tokens in no typical way."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path

__all__ = ["Text", "text_for"]

_CHARACTERS = 60_000
_RANDOM_TOKENS = 20_000


class Text:
    """Hands out a long text piece by piece, so that no two prompts share a prefix by accident."""

    def __init__(self, tokens: Iterable[int], start: Sequence[int] = ()) -> None:
        self._tokens = cycle(tokens)
        #: What the tokenizer puts before every prompt.
        self.start = list(start)

    def take(self, count: int) -> list[int]:
        return list(islice(self._tokens, count))

    def prompt(self, length: int) -> list[int]:
        return (self.start + self.take(length))[:length]


def text_for(folder: Path, vocabulary: int, trust_remote_code: bool) -> Text:
    """Returns Python's own manual in the model's tokens, or random tokens if it has no fitting tokenizer."""
    from transformers import AutoTokenizer

    try:
        from pydoc_data.topics import topics

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        prose = " ".join(" ".join(topics.values()).split())[:_CHARACTERS]
        tokens = tokenizer.encode(prose, add_special_tokens=False)
        marked = tokenizer.encode(prose[:100])
        start = marked[: marked.index(tokens[0])]
        if max(tokens + start) < vocabulary and len(set(tokens)) > 1:
            return Text(tokens, start)
    except Exception as error:
        # Whether the model runs without its tokenizer is for the engine to say.
        print(f"The prompts are random tokens, because the tokenizer failed with {error!r}")
    return Text(random.Random(0).choices(range(vocabulary), k=_RANDOM_TOKENS))
