"""Rotary embeddings whose angles depend on the length of the sequence: LongRoPE and dynamic NTK scaling.

vLLM chooses one set of angles for all requests. Here each request gets the angles that transformers gives it
alone, however it is batched, chunked, cached or preempted. This module imports neither torch nor vLLM.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm import compat

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

__all__ = ["LENGTHS", "LengthRule", "depends_on_length", "length_rule", "restart_outgrown", "salt_cache"]

#: The key under which a step's `Batch.memo` holds the length that decides each token's angles.
LENGTHS = "rope_lengths"


@dataclass(frozen=True)
class LengthRule:
    """Says which length decides a token's angles, and which requests can share cached keys."""

    #: Up to this length the angles are the plain ones.
    trained_length: int
    #: LongRoPE switches the whole sequence at that length. Dynamic scaling leaves earlier tokens as they are.
    switches: bool

    def lengths(self, positions: range, prompt_length: int, total_length: int) -> list[int]:
        known = total_length if self.switches else prompt_length
        return [max(known, position + 1) for position in positions]

    def scale_name(self, prompt_length: int, total_length: int) -> str:
        """Returns a name that two requests share if equal prefixes give them equal keys."""
        if self.switches:
            return "long" if total_length > self.trained_length else "plain"
        return str(max(prompt_length, self.trained_length))


def depends_on_length(parameters: Mapping[str, Any]) -> bool:
    kind = parameters.get("rope_type")
    # With `alpha`, the scaling is fixed.
    return kind == "longrope" or (kind == "dynamic" and not parameters.get("alpha"))


def length_rule(text_config: Any) -> LengthRule | None:
    """Returns None for a model whose angles depend on the position alone."""
    given = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in given.values() if isinstance(value, Mapping)]
    parameters = next(filter(depends_on_length, by_layer_type or [given]), None)
    if parameters is None:
        return None
    if parameters["rope_type"] == "longrope":
        return LengthRule(parameters["original_max_position_embeddings"], switches=True)
    return LengthRule(text_config.max_position_embeddings, switches=False)


def salt_cache(request: Request, rule: LengthRule) -> None:
    """Lets the request share cache blocks only with requests of the same scale."""
    request.dlpatch_rope_rule = rule
    request.dlpatch_rope_scale = rule.scale_name(request.num_prompt_tokens, request.num_tokens)
    request.cache_salt = f"{request.dlpatch_rope_scale}/{request.cache_salt or ''}"
    request.block_hashes.clear()
    request.update_block_hashes()


def restart_outgrown(scheduler: Scheduler, rule: LengthRule) -> None:
    """Preempts each request whose scale has changed, so that its keys are computed again."""
    for request in list(scheduler.running):
        if request.dlpatch_rope_scale != rule.scale_name(request.num_prompt_tokens, request.num_tokens):
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
            # Older releases assert that a resumed request did not run in the step before.
            compat.LAST_STEP_REQUESTS.read(scheduler, set()).discard(request.request_id)
            salt_cache(request, rule)
