"""Makes sampling fast, on the host and on a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITH_STREAMS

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


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:FusedLogitsProcessor.sampling",
    requires=WITH_STREAMS,
    reason="It filters in plain torch, where the vendor may have one op for top-k and top-p.",
    remove_when="A backend can supply the filter.",
)
def sample_by_the_ops(original: Callable[[Any, Any], Any], self: FusedLogitsProcessor, logits: Any) -> Any:
    from dlpatch.engines.lmdeploy.layers import sampling

    if self.sampling_inputs.max_top_k == 1 or self.guided_processors:
        return original(self, logits)
    return sampling.sample_by_the_ops(active.context(), logits, self.sampling_inputs)
