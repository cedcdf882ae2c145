"""Bounds the memory that a prompt's scores take, and lets its logits be float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.logits_process import SamplingInputs
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent, BatchedOutputs
    from lmdeploy.pytorch.messages import HistoryLogits
    from lmdeploy.pytorch.model_inputs import ModelInputs

    from dlpatch.engines.lmdeploy.runner.scoring import PromptScorer

_STEP = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._async_step"
_TOO_LARGE = "for all tokens of a prefill at once, which takes 10 GB for 8,192 tokens of a Qwen model."
_SLICED = "lmdeploy scores a prompt in slices."


def _scorer(agent: BaseModelAgent) -> PromptScorer:
    from dlpatch.engines.lmdeploy.runner.scoring import PromptScorer

    scorer: PromptScorer = vars(agent).setdefault("_dlpatch_scorer", PromptScorer(agent.get_logits))
    return scorer


@pack.wrap(_STEP, versions=">=0.14", reason=f"A perplexity is computed {_TOO_LARGE}", remove_when=_SLICED)
async def perplexity_in_slices(
    original: Callable[..., Any], self: BaseModelAgent, *args: Any, **step: Any
) -> Any:
    if not step.pop("return_ce_loss", False) or step["inputs"] is None:
        return await original(self, *args, **step)
    forward, push, losses = self.async_forward, self._push_output, None

    # Every rank computes them, because the projection may be a collective.
    async def forward_and_score(inputs: ModelInputs, **options: Any) -> Any:
        nonlocal losses
        output = await forward(inputs, **options)
        losses = _scorer(self).losses(output["hidden_states"][0], inputs)
        return output

    def push_with_losses(output: BatchedOutputs) -> None:
        output.ce_loss = losses
        push(output)

    with (
        overridden(self, "async_forward", forward_and_score),
        overridden(self, "_push_output", push_with_losses),
    ):
        return await original(self, *args, **step)


@pack.wrap(_STEP, versions=">=0.18", reason=f"Prompt logprobs are computed {_TOO_LARGE}", remove_when=_SLICED)
async def prompt_logprobs_in_slices(
    original: Callable[..., Any], self: BaseModelAgent, *args: Any, **step: Any
) -> Any:
    if not self._is_prefill_input_logprobs(step["inputs"]):
        return await original(self, *args, **step)
    from lmdeploy.pytorch.engine.model_agent.agent import BatchedLogProbs

    make_output = self._get_outputs_with_logprobs
    sampling: SamplingInputs = step["sampling_inputs"]
    top, normalise = sampling.max_num_logprobs, self.misc_config.logprobs_mode == "raw_logprobs"

    def score(hidden: Any, inputs: ModelInputs) -> Any:
        values, ids = _scorer(self).logprobs(hidden, inputs, top, normalise)
        return BatchedLogProbs(vals=values, indices=ids.int())

    def output_with(logprobs: Any, *others: Any) -> Any:
        output = make_output(None, *others)
        output.logprobs = logprobs
        return output

    with (
        overridden(self, "_get_input_logits", score),
        overridden(self, "_get_outputs_with_logprobs", output_with),
    ):
        return await original(self, *args, **step)


_BORROWED = "The patches that score a prompt in slices stand in for it."
pack.watch(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._get_input_logits",
    versions=">=0.18",
    reason=_BORROWED,
)
pack.watch(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._get_outputs_with_logprobs",
    versions=">=0.18",
    reason=_BORROWED,
)


@pack.wrap(
    "lmdeploy.pytorch.messages:HistoryLogits.get_logits",
    versions=">=0.12",
    reason="It takes the logits of a chunked prompt to have 16 bits, so in float32 a reward ends the engine.",
    remove_when="lmdeploy keeps logits of any dtype.",
)
def logits_of_any_dtype(original: Callable[[Any], Any], self: HistoryLogits) -> Any:
    import torch

    if self._torch_dtype is not torch.float32:
        return original(self)
    return torch.from_numpy(self.get_real()).view(torch.float32)
