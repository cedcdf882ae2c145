"""Computes the output head in float32, where an option or the model's config asks for that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.releases import Member

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from torch import Tensor

_PROCESSOR = "sglang.srt.layers.logits_processor:LogitsProcessor"
_FLOAT32_OUTPUT = Member(pack.uses(f"{_PROCESSOR}.use_fp32_lm_head_output", versions=">=0.5.23"))
# The weight is widened in bands, because a float32 copy of a large head takes gigabytes.
_ROWS_AT_ONCE = 8192


@pack.wrap(
    f"{_PROCESSOR}._compute_lm_head",
    reason="SGLang ignores the wish for float32 once a head has a method of its own, as a bound one has.",
    remove_when="SGLang tells a head's method which dtype it wants.",
)
def float32_head(
    original: Callable[..., Tensor],
    self: LogitsProcessor,
    hidden_states: Tensor,
    lm_head: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if self.use_fp32_lm_head or _FLOAT32_OUTPUT.read(self):
        from dlpatch.engines.shared.quantised.load import packing_of

        # As in SGLang, a head that is quantised or has a LoRA adapter keeps its own arithmetic.
        if packing_of(lm_head) is None and not hasattr(lm_head, "apply_lora"):
            return _in_float32(hidden_states, lm_head.weight, getattr(lm_head, "bias", None))
    return original(self, hidden_states, lm_head, *args, **kwargs)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    import torch

    x = x.float()
    logits = torch.cat([x @ band.float().T for band in weight.split(_ROWS_AT_ONCE)], -1)
    return logits if bias is None else logits + bias
