"""Mends sampling options that end the engine's loop, fail, have no effect or change returned logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.logits_processors import PENALTIES, LogitBias, Penalties

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

# At this temperature, only a logit within rounding of the best can be drawn.
_LEAST_TEMPERATURE = 1e-6
_LOCAL = "Its result is a local function, which cannot be sent to the engine's process (error 500)."
_IN_PLACE = (
    "Sampling changes its logits in place, and for a prompt that runs alone they are a view of those that "
    "are returned. So a reward model's score is divided by the default temperature of 0.8."
)


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:_torch_topk",
    reason="A top_k or logprobs above the size of the vocabulary ends the engine's loop.",
    remove_when="lmdeploy limits both to the size of the vocabulary.",
)
def top_k_within_vocabulary(
    original: Callable[..., Any], x: Any, k: int, dim: int = -1, *args: Any, **kwargs: Any
) -> Any:
    return original(x, min(k, x.shape[dim]), dim, *args, **kwargs)


@pack.wrap(
    "lmdeploy.serve.core.generation_config:build_generation_config",
    versions=">=0.16",
    reason="The server ignores presence_penalty and frequency_penalty.",
    remove_when="lmdeploy has both penalties.",
)
def apply_penalties(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    config = original(request, *args, **kwargs)
    presence, frequency = (getattr(request, name, None) or 0.0 for name in PENALTIES)
    if presence or frequency:
        config.logits_processors = [*(config.logits_processors or ()), Penalties(presence, frequency)]
    return config


@pack.wrap(
    "lmdeploy.serve.openai.chat_completions.logits_processors:logit_bias_logits_processor",
    versions=">=0.16",
    reason=_LOCAL,
    remove_when="Its result pickles.",
)
@pack.wrap(
    "lmdeploy.serve.openai.api_server:logit_bias_logits_processor",
    versions="<0.16",
    reason=_LOCAL,
    remove_when="lmdeploy 0.15 is no longer supported.",
)
def send_logit_bias(original: Callable[..., Any], *args: Any, **kwargs: Any) -> LogitBias:
    # The original has checked and clamped the biases, and bound them to that function.
    return LogitBias(*original(*args, **kwargs).args)


@pack.replace(
    "lmdeploy.pytorch.engine.logits_process:_process_bad_words_",
    independent="It only bans the tokens that the mask selects.",
    reason="Beside a request that bans more tokens, the padding lifts the ban on token 0. In 0.11 it ends "
    "the engine's loop. Also, indexing by a mask waits for the device.",
    remove_when="The padding writes no score, and the ban is a masked fill.",
)
def ban_without_padding(scores: Any, bad_words: Any, mask: Any, filter_value: float = -float("inf")) -> Any:
    # The padding comes last, and here repeats the row's first entry.
    tokens = bad_words.where(mask, bad_words[:, :1].clamp(min=0))
    return scores.scatter_(1, tokens, scores.gather(1, tokens).masked_fill_(mask | mask[:, :1], filter_value))


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent.async_sampling_logits",
    order=-1,
    reason="In float16 a low temperature overflows the logits. In 16 bits, one request's top_p cuts the tail "
    "of all others, and logprobs lose digits.",
    remove_when="lmdeploy samples in float32.",
)
async def sample_in_float32(
    original: Callable[..., Any], self: BaseModelAgent, logits: Any, *args: Any, **kwargs: Any
) -> Any:
    return await original(self, logits.float(), *args, **kwargs)


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:_process_temperature_",
    reason="A temperature just above 0 overflows the logits, and the tokens are then arbitrary.",
    remove_when="lmdeploy has a least temperature.",
)
def least_temperature(original: Callable[[Any, Any], Any], scores: Any, temperature: Any) -> Any:
    return original(scores, temperature.float().clamp(min=_LEAST_TEMPERATURE))


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._step_postprocess_with_output",
    versions=">=0.12",
    reason=_IN_PLACE,
    remove_when="lmdeploy samples from a copy when it returns the logits.",
)
async def keep_returned_logits(
    original: Callable[..., Any], self: BaseModelAgent, last_logits: Any, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("return_logits"):
        last_logits = last_logits.clone()
    return await original(self, last_logits, *args, **kwargs)


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent._slice_outs",
    versions="<0.12",
    reason=_IN_PLACE,
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def copy_last_logits(original: Callable[..., Any], self: Any, inputs: Any, seq_length: Any) -> Any:
    last_rows = original(self, inputs, seq_length)
    # A decode step has no other rows, so it pays for no copy.
    return last_rows.clone() if len(last_rows) < len(inputs) else last_rows
