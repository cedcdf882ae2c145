"""Finds a stop string in an answer that comes in pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

__all__ = ["StopFinder"]


@dataclass
class StopFinder:
    words: Sequence[str] = ()
    keeps_word: bool = False
    #: A stop string does not count within this many tokens.
    min_tokens: int = 0
    #: The length of the answer in tokens, once a stop string has ended it.
    ended_at: int | None = None
    _held: str = ""

    def feed(self, piece: str, tokens: int, is_last: bool) -> str:
        """Returns the text that may be sent now. What could be the start of a stop string is held back."""
        if tokens <= self.min_tokens:
            return piece
        text = self._held + piece
        found = [(start + len(word), start) for word in self.words if (start := text.find(word)) >= 0]
        if found:
            end, start = min(found)
            self.ended_at = tokens
            return text[: end if self.keeps_word else start]
        starts = (i for i in range(len(text)) if any(word.startswith(text[i:]) for word in self.words))
        certain = len(text) if is_last else next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
