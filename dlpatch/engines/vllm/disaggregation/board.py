"""The prefills of one engine, by the `transfer_id` that a proxy gave to both nodes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dlpatch.engines.vllm.disaggregation.orders import Notice

__all__ = ["Board", "Progress", "Question"]


@dataclass(frozen=True)
class Question:
    transfer_id: str
    prompt: str
    #: Whether the answer may wait a moment for news.
    waits: bool = True


@dataclass(frozen=True)
class Progress:
    is_known: bool
    #: None while the prefill goes on.
    notice: Notice | None = None


@dataclass
class _Transfer:
    """The choices and prompts of a request share its id. Both lists name them by their prompts."""

    running: list[str] = field(default_factory=list)
    ended: list[tuple[str, Notice]] = field(default_factory=list)
    deadline: float = 0.0

    def has_ended(self, prompt: str) -> bool:
        return any(each == prompt for each, _ in self.ended)


class Board:
    """Gives each notice once, to whoever knows both its id and its prompt. It keeps one for `seconds`."""

    def __init__(self, seconds: float, patience: float = 1.0) -> None:
        self._seconds, self._patience = seconds, patience
        self._transfers: dict[str, _Transfer] = {}
        self._changed = threading.Condition()
        self._next_sweep = 0.0

    def begin(self, transfer_id: str, prompt: str) -> Callable[[Notice], None]:
        """Returns what to call, once, when that prefill has ended."""
        with self._changed:
            self._sweep()
            transfer = self._transfers.setdefault(transfer_id, _Transfer())
            transfer.running.append(prompt)

        def end(notice: Notice) -> None:
            with self._changed:
                transfer.running.remove(prompt)
                transfer.ended.append((prompt, notice))
                transfer.deadline = time.monotonic() + self._seconds
                self._changed.notify_all()

        return end

    def ask(self, question: Question) -> Progress:
        name, prompt = question.transfer_id, question.prompt
        with self._changed:
            self._changed.wait_for(
                lambda: name in self._transfers and self._transfers[name].has_ended(prompt),
                self._patience * question.waits,
            )
            if (transfer := self._transfers.get(name)) is None:
                return Progress(is_known=False)
            for place, (each, _) in enumerate(transfer.ended):
                if each == prompt:
                    return Progress(True, transfer.ended.pop(place)[1])
            # The prefill node may have been asked for fewer choices, or have read the prompt otherwise.
            return Progress(True, None if prompt in transfer.running else Notice())

    def _sweep(self) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            transfers, self._next_sweep = self._transfers.items(), now + self._seconds
            self._transfers = {name: each for name, each in transfers if each.running or each.deadline > now}
