"""Makes sampling fast on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import FusedLogitsProcessor


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:FusedLogitsProcessor.sampling",
    reason="On the host, torch's argmax is not vectorised, and takes a tenth of a small model's step.",
    remove_when="torch's argmax is as fast as NumPy's.",
)
def fast_greedy_sampling(original: Callable[[Any, Any], Any], self: FusedLogitsProcessor, logits: Any) -> Any:
    import torch

    # Before 0.14, this method also advances any grammars that it still has.
    if self.sampling_inputs.max_top_k == 1 and logits.is_cpu and not self.guided_processors:
        return torch.from_numpy(logits.float().numpy().argmax(-1))
    return original(self, logits)
