"""The situations that an engine is put in. Each reads from the engine's steps whether it really arose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dlpatch.errors import ConfigurationError
from dlpatch.kernels import fallbacks
from dlpatch.verify.children import progress
from dlpatch.verify.engine.interface import OfflineEngine, Request
from dlpatch.verify.engine.notes import Notes
from dlpatch.verify.engine.text import Text
from dlpatch.verify.records import GRAPHS, Answer, Situation

__all__ = ["Situations"]

_SHORTEST_CONTEXT = 64
# Above 2,048, float16 cannot count positions, and that is a common size of masks, tables and chunks.
_LONG_PROMPT = 2200
# transformers' attention takes memory by the square of the prompt.
_LARGEST_WINDOW = 4096
_PAST_THE_WINDOW = 200
# More than two blocks of 128 tokens, the largest that a vendor takes.
_SHARED_PREFIX = 300
# Lengths of prompts and answers. The answers end at different steps, so the batch shrinks.
_BATCH = ((1, 40), (17, 24), (63, 32), (5, 48), (130, 16), (32, 36), (47, 28), (90, 44))
# Three sequences are padded to a graph of four, and each enters a new block while it is replayed.
_GRAPH_BATCH = ((100, 56), (120, 48), (30, 40))


@dataclass(frozen=True)
class _Round:
    answers: list[Answer]
    #: For each step, the cached and the new tokens of each sequence.
    steps: list[list[tuple[int, int]]]
    replays: int

    @property
    def prefills(self) -> list[tuple[int, int]]:
        return [(cached, new) for step in self.steps for cached, new in step if new > 1]


class Situations:
    def __init__(self, engine: OfflineEngine, notes: Notes, text: Text, window: int | None) -> None:
        if engine.context_length < _SHORTEST_CONTEXT:
            raise ConfigurationError(
                f"The engine takes {engine.context_length} tokens for a request, and verify needs "
                f"{_SHORTEST_CONTEXT}. Allow it a longer context or a larger cache."
            )
        self._engine, self._notes, self._text, self._window = engine, notes, text, window

    def __iter__(self) -> Iterator[Situation]:
        makers = (self._short, self._long, self._batch, self._cached_prefix, self._graphs)
        for number, make in enumerate(makers, 1):
            situation = make()
            progress(f"[{number}/{len(makers)}] {situation.name}: {situation.detail}")
            yield situation

    def _short(self) -> Situation:
        (answer,) = self._ask([self._request(7, 32)]).answers
        return Situation("short prompt", [answer], True, f"{len(answer.prompt)} tokens", tests_scale=True)

    def _long(self) -> Situation:
        window = self._window or 0
        length = max(_LONG_PROMPT, window + _PAST_THE_WINDOW if window <= _LARGEST_WINDOW else 0)
        result = self._ask([self._request(length, 32)])
        taken, chunks = len(result.answers[0].prompt), len(result.prefills)
        detail = f"{taken} tokens" + (f" in {chunks} chunks" if chunks > 1 else "")
        if taken < length:
            detail += ", all that the context holds"
        if window:
            detail += f", {'beyond' if taken > window else 'within'} the window of {window}"
        return Situation("long prompt", result.answers, True, detail)

    def _batch(self) -> Situation:
        result = self._ask([self._request(*lengths) for lengths in _BATCH])
        most = max(map(len, result.steps), default=0)
        detail = f"up to {most} sequences in a step" if most > 1 else "the engine ran one sequence at a time"
        return Situation("batch", result.answers, most > 1, detail, tests_scale=True)

    def _cached_prefix(self) -> Situation:
        shared = self._text.prompt(min(_SHARED_PREFIX, self._engine.context_length - 48))
        first = self._ask([Request(shared + self._text.take(9), 8)])
        later = self._ask([Request(shared + self._text.take(length), 16) for length in (20, 3)])
        # Without a hit, each prompt has a chunk that starts at its first token.
        hit = min((cached for cached, _ in later.prefills), default=0)
        happened = hit > len(self._text.start)
        detail = (
            f"{hit} of {len(shared)} shared tokens came from the cache"
            if happened
            else "the engine computed the prefix again, as it does with this model or these options"
        )
        return Situation("cached prefix", first.answers + later.answers, happened, detail)

    def _graphs(self) -> Situation:
        result = self._ask([self._request(*lengths) for lengths in _GRAPH_BATCH])
        detail = f"{result.replays} steps were replayed" if result.replays else self._why_eager()
        return Situation(GRAPHS, result.answers, result.replays > 0, detail, tests_scale=True)

    def _why_eager(self) -> str:
        reasons = [reason for op, reason in self._notes.read_all("fallbacks") if op == fallbacks.GRAPH]
        if reasons:
            return f"decode ran eagerly: {reasons[0]}"
        if not self._notes.read("model")[0]["has_graphs"]:
            return "this device has no graphs"
        return "decode ran eagerly, as the engine's options ask"

    def _request(self, prompt: int, answer: int) -> Request:
        # Engines differ by a token or two in what they count against the context.
        room = self._engine.context_length - 4
        answer = min(answer, room // 2)
        return Request(self._text.prompt(min(prompt, room - answer)), answer)

    def _ask(self, requests: Sequence[Request]) -> _Round:
        steps, replays = len(self._notes.read("steps")), len(self._notes.read("replays"))
        answers = self._engine.generate(requests)
        return _Round(answers, self._notes.read("steps")[steps:], len(self._notes.read("replays")) - replays)
