"""What `verify` needs from an engine. Each adapter implements it as `Engine` in its `offline.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from dlpatch.verify.records import Answer

__all__ = ["OfflineEngine", "Request"]


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int


class OfflineEngine(ABC):
    """A started engine, driven through its offline API."""

    #: The most tokens that a prompt and its answer may have.
    context_length: int
    #: What the options change in the model's config. transformers gets the same changes.
    config_overrides: dict[str, Any]

    @abstractmethod
    def __init__(self, model: str, options: Sequence[str]) -> None:
        """Starts the engine on a folder. `options` are spelt as on the command line of its server."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """Submits all requests at once, and returns their greedy answers with `TOP_LOGPROBS` logprobs."""

    @abstractmethod
    def stop(self) -> None: ...
