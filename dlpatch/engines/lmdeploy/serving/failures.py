"""Says why one request has failed while the engine goes on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.shared.requests.failures import MESSAGES, NOT_FINITE

if TYPE_CHECKING:
    from lmdeploy.messages import EngineOutput

__all__ = ["Failure", "failure_in"]


@dataclass(frozen=True)
class Failure:
    """The status of a failed request. lmdeploy takes any status that it does not know for an error."""

    message: str

    def __str__(self) -> str:
        return self.message


def failure_in(output: EngineOutput, scores_prompt: bool) -> Failure | None:
    """Returns the failure that an `EngineOutput` shows, if any."""
    if len(output.token_ids) and output.token_ids[-1] < 0:
        return Failure(MESSAGES[output.token_ids[-1]])
    scores = [compat.CE_LOSS.read(output) or 0.0]
    if output.logits is not None:
        scores += output.logits.amax(-1).flatten().tolist()
    if scores_prompt:
        scores += [value for row in output.logprobs or () for value in row.values()]
    return None if all(map(math.isfinite, scores)) else Failure(MESSAGES[NOT_FINITE])
