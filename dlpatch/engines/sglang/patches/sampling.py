"""Patches that sample with seeds, penalties and grammars, and need no Triton, sgl_kernel or compiler."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar
    from torch import Tensor

_GRAMMARS = "sglang.srt.constrained.xgrammar_backend"
_WHY_UNCOMPILED = "It is compiled on first use, which stalls every running request."
_WHY_BITMASK = "SGLang applies the mask with Triton or sgl_kernel_npu, and refuses other devices."
_XGRAMMARS_FORMAT = "It only chooses a kernel. The format of the mask is xgrammar's."
_BITMASK_IN_TORCH = "SGLang applies the mask in plain torch on a platform without Triton."


@pack.replace(
    "sglang.srt.layers.sampler:multinomial_with_seed",
    reason="It hashes with Triton or sgl_kernel, and computes in float64, which not every device has.",
    remove_when="SGLang has a seeded draw in plain torch and float32.",
)
def draw_seeded(logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    from dlpatch.engines.sglang.runner import sampling

    return sampling.draw_seeded(logprobs, seed, positions)


@pack.build(
    "sglang.srt.sampling.penalties:apply_scaling_penalties",
    versions=">=1",
    reason=_WHY_UNCOMPILED,
    remove_when="A platform can switch off SGLang's use of torch.compile.",
)
@pack.build(
    "sglang.srt.sampling.penaltylib.repetition_penalty:apply_scaling_penalties",
    versions="<1",
    reason=_WHY_UNCOMPILED,
    remove_when="Releases before 1.0 leave the support window.",
)
def uncompiled_repetition_penalty(original: Callable[..., Any]) -> Any:
    return inspect.unwrap(original)


@pack.replace(
    f"{_GRAMMARS}:XGrammarGrammar.apply_vocab_mask",
    independent=_XGRAMMARS_FORMAT,
    reason=_WHY_BITMASK,
    remove_when=_BITMASK_IN_TORCH,
)
def mask_by_grammar(self: XGrammarGrammar, logits: Tensor, vocab_mask: Tensor) -> None:
    mask_by_backend(logits, vocab_mask)


@pack.replace(
    f"{_GRAMMARS}:XGrammarGrammarBackend.apply_vocab_mask",
    independent=_XGRAMMARS_FORMAT,
    reason=_WHY_BITMASK,
    remove_when=_BITMASK_IN_TORCH,
)
def mask_by_backend(logits: Tensor, vocab_mask: Tensor) -> None:
    from dlpatch.engines.sglang.runner.failures import apply_grammars

    apply_grammars(logits, vocab_mask)
