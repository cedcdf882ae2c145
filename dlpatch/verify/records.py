"""What the engine's process and transformers' process hand back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlpatch.verify.tolerance import Array

__all__ = ["GRAPHS", "TOP_LOGPROBS", "Answer", "EngineRun", "Expected", "Reference", "Scores", "Situation"]

#: How many of the likeliest tokens are compared at each step.
TOP_LOGPROBS = 20
#: The name of the situation that decodes through graphs.
GRAPHS = "decode graphs"


@dataclass(frozen=True)
class Answer:
    """An engine's greedy answer to one prompt."""

    prompt: list[int]
    #: [steps, candidates]: the chosen token of each step, and then the likeliest others.
    candidates: Array
    #: The engine's logprob of each candidate.
    logprobs: Array

    @classmethod
    def from_rows(
        cls, prompt: list[int], tokens: Sequence[int], rows: Sequence[Mapping[int, float]]
    ) -> Answer:
        """Makes an answer from the chosen tokens, and the logprobs by token that each step reported."""
        steps = list(zip(tokens, rows, strict=True))
        width = min(TOP_LOGPROBS, *map(len, rows))
        candidates = [
            [token, *sorted(row.keys() - {token}, key=row.__getitem__, reverse=True)][:width]
            for token, row in steps
        ]
        logprobs = [
            [row.get(one, np.nan) for one in ones] for ones, row in zip(candidates, rows, strict=True)
        ]
        return cls(prompt, np.array(candidates), np.array(logprobs, dtype=np.float64))

    @property
    def tokens(self) -> list[int]:
        return [int(token) for token in self.candidates[:, 0]]


@dataclass(frozen=True)
class Situation:
    """The answers that one situation gave, and what the engine's steps show of it."""

    name: str
    answers: list[Answer]
    happened: bool
    #: What the steps show, or why the situation did not apply.
    detail: str
    #: Whether its answers are short enough to be scored again with a wrong attention scale.
    tests_scale: bool = False


@dataclass(frozen=True)
class EngineRun:
    situations: list[Situation]
    dtype: str
    #: The keys `device`, `facts` and `caveats` of the record, as the engine's worker saw them.
    device: dict[str, Any]
    #: Pairs of an op and a reason.
    fallbacks: list[tuple[str, str]]
    #: What the engine's options change in the model's config.
    config_overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def answers(self) -> list[Answer]:
        return [answer for situation in self.situations for answer in situation.answers]


@dataclass(frozen=True)
class Scores:
    """What one pass of transformers gives for an answer's own tokens."""

    #: Of the answer's candidates.
    logprobs: Array
    #: How far each chosen token lies below the best of its step.
    shortfalls: Array
    #: [layers, positions, width]: a sketch of each layer's output, if the run is traced.
    layers: Array | None = None


@dataclass(frozen=True)
class Expected:
    """Every pass of transformers over one answer."""

    #: In float32.
    exact: Scores
    #: In the engine's precision, which shows how much rounding alone does to this model.
    rounded: Scores
    #: In float32 with a wrong attention scale, by the phase that has it: prefill or decode.
    scaled: dict[str, Scores] = field(default_factory=dict)


@dataclass(frozen=True)
class Reference:
    #: By situation, for each of its answers.
    expected: dict[str, list[Expected]]
    #: A key of `TOLERANCES`.
    precision: str
    has_experts: bool = False
    #: transformers' name for the list of decoder layers, such as `model.layers`.
    stack: str = "layers"
    notes: list[str] = field(default_factory=list)
