"""Patches for beam search. Each beam is an ordinary row of a decode step, in pages of one token."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.beam_search.beam_group import BeamGroup
    from sglang.srt.beam_search.coordinator import BeamCoordinator
    from sglang.srt.managers.req import Req

_COORDINATOR = "sglang.srt.beam_search.coordinator:BeamCoordinator"


@pack.wrap(
    f"{_COORDINATOR}.validate_and_init",
    reason="SGLang admits beams that would share one recurrent state, or that it cannot compute again.",
    remove_when="SGLang refuses these itself.",
)
def refuse_beams(original: Callable[..., Any], self: BeamCoordinator, req: Req, recv_req: Any) -> Any:
    from dlpatch.engines.sglang import options

    config = self.model_config
    rope = getattr(config.hf_text_config, "rope_parameters", None) or {}
    causes = {
        "recurrent layers, whose state SGLang does not copy to a beam": options.has_recurrent_state(config),
        "a pool for windows": config.is_hybrid_swa,
        "LongRoPE": rope.get("rope_type", rope.get("type")) == "longrope",
        "images, video or sound": recv_req.mm_inputs is not None,
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        return f"Beam search does not work with {cause}. Leave out `beam_width`."
    return original(self, req, recv_req)


@pack.wrap(
    f"{_COORDINATOR}._finish_group",
    reason="Beams skip the sampler, so logits that are not finite would give them arbitrary tokens.",
    remove_when="SGLang aborts a request whose row of the logits has no distribution.",
)
def fail_lost_beams(original: Callable[..., None], self: BeamCoordinator, group: BeamGroup) -> None:
    from dlpatch.engines.sglang.runner import failures

    # A NaN ranks first, and stays in the score of every beam that descends from it.
    if not any(math.isnan(beam.cum_logprob) for beam in group.finalize()):
        return original(self, group)
    leader: Any = group.leader
    failures.abort(leader)
    self._abort_group(group)
    return None
