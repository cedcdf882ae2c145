"""Scales dynamic NTK and LongRoPE by each sequence's own length. lmdeploy takes the longest of the batch.

As in transformers, a prompt's tokens are scaled for the whole prompt, and each later token for its own
position. LongRoPE has two sets of angles. A sequence that outgrows the first is computed again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.backends.default.rotary_embedding import (
        LlamaDynamicNTKScalingRotaryEmbedding,
    )
    from lmdeploy.pytorch.engine.engine import Engine
    from lmdeploy.pytorch.engine.logits_process import SamplingInputs
    from lmdeploy.pytorch.engine.request import Request
    from lmdeploy.pytorch.messages import SchedulerSequence
    from lmdeploy.pytorch.paging.block_trie.trie import BlockTrie
    from lmdeploy.pytorch.strategies.ar.sequence import ARSequenceStrategy
    from torch import Tensor

_ROTARY = "lmdeploy.pytorch.backends.default.rotary_embedding"
_AGENT = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent"
_TRIE = "lmdeploy.pytorch.paging.block_trie:BlockTrie"
_FOLLOWS_BATCH = "The angles follow the longest sequence of the batch, so a long request changes a short one."
_FOLLOWS_CHUNK = "The angles of a prompt follow the end of each chunk, and not the end of the prompt."
_SHARED = "Sequences share cached blocks though their lengths give them different angles."
_OWN_LENGTH = "lmdeploy scales each sequence by its own length."
# A key in the dict that the scheduler sends to the worker for each sequence of a step.
_LENGTH = "dlpatch_rotary_length"
# For each sequence of the running prefill, the least length that its tokens are scaled for.
_least_lengths: ContextVar[list[int] | None] = ContextVar("least_lengths", default=None)


class _Scaling(NamedTuple):
    #: Up to this length, the angles do not depend on it.
    trained_length: int
    is_long_rope: bool


def _scaling_in(config: Any) -> _Scaling | None:
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kind = settings.get("rope_type", settings.get("type"))
    if kind == "dynamic":
        return _Scaling(config.max_position_embeddings, is_long_rope=False)
    if kind in ("longrope", "su"):
        name = "original_max_position_embeddings"
        return _Scaling(
            settings.get(name, getattr(config, name, config.max_position_embeddings)), is_long_rope=True
        )
    return None


def _scaling_of(seq: SchedulerSequence) -> _Scaling | None:
    return getattr(seq.sampling_param, "dlpatch_scaling", None)


def _lengths(position_ids: Tensor) -> Tensor:
    """Returns the length that each token is scaled for, as [1, tokens, 1]."""
    from lmdeploy.pytorch.model_inputs import get_step_ctx_manager

    from dlpatch.kernels.transfer import upload

    lengths = position_ids.amax(0) + 1
    if least := _least_lengths.get():
        counts = get_step_ctx_manager().current_context().attn_metadata.batch.query_lens
        each = [length for length, count in zip(least, counts, strict=True) for _ in range(count)]
        lengths = lengths.maximum(upload(each, lengths.device, lengths.dtype))
    return lengths[None, :, None]


def _angles(x: Tensor, position_ids: Tensor, frequencies: Tensor, scale: Tensor | float = 1.0) -> Any:
    angles = (position_ids[..., None].float() * frequencies).repeat(1, 1, 2)
    return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)


@pack.replace(
    f"{_ROTARY}:LlamaDynamicNTKScalingRotaryEmbedding.forward", reason=_FOLLOWS_BATCH, remove_when=_OWN_LENGTH
)
def dynamic_rotary_by_sequence(
    self: LlamaDynamicNTKScalingRotaryEmbedding, x: Tensor, position_ids: Tensor
) -> Any:
    lengths = _lengths(position_ids).clamp(min=self.max_position_embeddings)
    return _angles(x, position_ids, self._ntk_inv_freq(lengths))


@pack.replace(
    f"{_ROTARY}:LongRoPEScalingRotaryEmbeddingImpl.forward", reason=_FOLLOWS_BATCH, remove_when=_OWN_LENGTH
)
def long_rotary_by_sequence(self: Any, x: Tensor, position_ids: Tensor) -> Any:
    import torch

    if self.inv_freq.device != x.device:
        self.to(x.device)
    is_long = _lengths(position_ids) > self.original_max_position_embeddings
    factors = torch.where(is_long, self.long_factor, self.short_factor)
    scale = torch.where(is_long, self.long_mscale, self.short_mscale) if self.mscale is None else self.mscale
    return _angles(x, position_ids, self.inv_freq / factors, scale)


@pack.wrap(
    "lmdeploy.pytorch.engine.engine:Engine._add_message",
    reason="The scheduler does not know that the angles depend on the length.",
    remove_when=_OWN_LENGTH,
)
def note_rotary_scaling(original: Callable[[Any, Any], None], self: Engine, reqs: list[Request]) -> None:
    scaling = _scaling_in(self.model_config.llm_config)
    for request in reqs:
        request.data["sampling_param"].dlpatch_scaling = scaling
    original(self, reqs)


@pack.wrap(
    "lmdeploy.pytorch.engine.inputs_maker:InputsMakerAsync._make_forward_inputs",
    reason=_FOLLOWS_CHUNK,
    remove_when=_OWN_LENGTH,
)
def send_rotary_lengths(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    step = original(*args, **kwargs)
    if compat.step_is_prefill(step):
        running: list[SchedulerSequence] = step["running"]
        sampling: SamplingInputs = step["sampling_inputs"]
        for seq, context in zip(running, sampling.session_ctx, strict=True):
            if scaling := _scaling_of(seq):
                # After a preemption, the prefill has a part of the answer too.
                context[_LENGTH] = seq.num_valid_ids - (0 if scaling.is_long_rope else seq.num_new_tokens)
    return step


@pack.wrap(f"{_AGENT}._async_step", versions=">=0.12", reason=_FOLLOWS_CHUNK, remove_when=_OWN_LENGTH)
@pack.wrap(
    f"{_AGENT}._async_step_background",
    versions="<0.12",
    reason=_FOLLOWS_CHUNK,
    remove_when="lmdeploy 0.11 is no longer supported.",
)
async def receive_rotary_lengths(original: Callable[..., Any], *args: Any, **step: Any) -> Any:
    contexts = getattr(step.get("sampling_inputs"), "session_ctx", None) or ()
    _least_lengths.set([context[_LENGTH] for context in contexts if _LENGTH in context])
    return await original(*args, **step)


@pack.wrap(f"{_TRIE}.match", reason=_SHARED, remove_when=_OWN_LENGTH)
@pack.wrap(f"{_TRIE}.allocate", reason=_SHARED, remove_when=_OWN_LENGTH)
def share_only_unscaled_blocks(
    original: Callable[[Any, Any], None], self: BlockTrie, seq: SchedulerSequence
) -> None:
    scaling = _scaling_of(seq)
    if scaling is None or seq.num_valid_ids <= scaling.trained_length:
        original(self, seq)


@pack.wrap(
    "lmdeploy.pytorch.strategies.ar.sequence:ARSequenceStrategy.update_running",
    reason="An answer that outgrows LongRoPE's first set of angles still reads keys that were made with it.",
    remove_when="lmdeploy computes such a sequence again.",
)
def recompute_with_long_angles(
    original: Callable[..., None],
    self: ARSequenceStrategy,
    running: list[SchedulerSequence],
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, running, *args, **kwargs)
    for seq in running:
        scaling = _scaling_of(seq)
        outgrows = scaling and scaling.is_long_rope and seq.num_valid_ids == scaling.trained_length + 1
        if outgrows and seq.status.name == "RUNNING":
            # This is a preemption, so the token of a step that is already queued is dropped.
            seq.state.deactivate()
            seq.state.evict()
            compat.release_blocks(seq)
