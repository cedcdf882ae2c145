"""Runs the models with gated delta layers, which keep a state for each sequence beside the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import RECURRENT_STATE, models_of, pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.resources.defaults import is_default
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from lmdeploy.pytorch.config import ModelConfig
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase
    from lmdeploy.pytorch.paging.seq_states.states import StateBase

    from dlpatch.engines.lmdeploy.runner.batch import StepMetadata

_SINCE = ">=0.18"
_MODELS = "lmdeploy.pytorch.models"
_STATES = "lmdeploy.pytorch.paging.seq_states.states"
_FROM_BACKEND = "lmdeploy takes it from the backend."
_ONE_AHEAD = (
    "A step that is already queued puts a token into the state of a sequence that is then preempted or "
    "stopped. When the sequence goes on, that token is put in again."
)
_RECOMPUTES = "lmdeploy computes such a sequence again."
_ROUNDS_NORMS = "It adds 1 to the weights of the norms in the checkpoint's dtype, which rounds them."
_AGREES = "lmdeploy's model agrees with transformers'."
# What the states of a batch size that nobody chose may take of the free memory.
_SHARE_OF_STATES = 0.5


@pack.wrap(
    "lmdeploy.pytorch.config:ModelConfig.from_hf_config",
    versions=_SINCE,
    feature=RECURRENT_STATE,
    reason="The states have the shapes of lmdeploy's kernels, and bfloat16 whatever the model's dtype. It "
    "also reads fields that transformers' config lacks.",
    remove_when=_FROM_BACKEND,
)
def shape_states(
    original: Callable[..., ModelConfig], cls: type, hf_config: Any, *args: Any, **kwargs: Any
) -> ModelConfig:
    import torch
    from lmdeploy.pytorch import envs

    from dlpatch.engines.lmdeploy.runner.batch import STATES_IN_A_SLOT

    text = hf_config.get_text_config()
    kinds = list(getattr(text, "layer_types", None) or ())
    if "linear_attention" not in kinds:
        return original(cls, hf_config, *args, **kwargs)
    # The models gate their attention in any case, and take each layer's kind from `layer_types`.
    text.attn_output_gate = True
    vars(text).setdefault("full_attention_interval", 4)
    config = original(cls, hf_config, *args, **kwargs)
    # A drafter has no states.
    if config.is_gated_delta and config.states_shapes:
        layers = kinds[: text.num_hidden_layers].count("linear_attention")
        ((_, channels, width), _), ((_, *state), _) = config.states_shapes
        # With drafts, lmdeploy widens the convolution's state, and gives the other an axis for them.
        chain = vars(config)[STATES_IN_A_SLOT] = state[0] if len(state) > 3 else 1
        config.states_shapes = [
            ((layers, *state[:-3], width - chain, channels), config.dtype),
            ((layers, *state), torch.float32 if envs.fp32_mamba_ssm_dtype else config.dtype),
        ]
        # The engine cannot count blocks of no size.
        config.num_layers = max(1, text.num_hidden_layers - layers)
    if config.is_gated_delta:
        compat.forget_cuda_libraries(config)
    return config


@pack.replace(
    "lmdeploy.pytorch.nn.gated_delta:build_rmsnorm_gated",
    versions=_SINCE,
    feature=RECURRENT_STATE,
    independent="It only imports the norm.",
    reason="The gated norm comes from a library of Triton kernels.",
    remove_when=_FROM_BACKEND,
)
def gated_norm(hidden_size: int, eps: float = 1e-6, **kwargs: Any) -> Any:
    from dlpatch.engines.lmdeploy.layers.families.gated_delta import GatedNorm

    return GatedNorm(active.context(), hidden_size, eps, **kwargs)


@pack.replace(
    "lmdeploy.pytorch.backends.gated_delta_rule:GatedDeltaMeta.__init__",
    versions=_SINCE,
    feature=RECURRENT_STATE,
    independent="It only prepares the step for lmdeploy's own kernels.",
    reason="Qwen3-Next describes its step for lmdeploy's kernels without asking the backend.",
    remove_when=_FROM_BACKEND,
)
def batch_for_states(
    self: Any, num_tokens: int, conv_kernel_size: int, state_ids: Any, attn_metadata: StepMetadata
) -> None:
    self.batch = attn_metadata.batch


@pack.wrap(
    f"{_STATES}:ReadyState.evict",
    versions=_SINCE,
    feature=RECURRENT_STATE,
    reason=_ONE_AHEAD,
    remove_when=_RECOMPUTES,
)
@pack.wrap(
    f"{_STATES}:StoppedState.activate",
    versions=_SINCE,
    feature=RECURRENT_STATE,
    reason=_ONE_AHEAD,
    remove_when=_RECOMPUTES,
)
def drop_interrupted_state(original: Callable[[Any], None], self: StateBase) -> None:
    original(self)
    if self.seq.logical_state >= 0:
        compat.release_blocks(self.seq)


@pack.wrap(
    "lmdeploy.pytorch.engine.executor.base:ExecutorBase._reserve_state_cache_mem",
    versions=_SINCE,
    feature=RECURRENT_STATE,
    reason="The states of the default batch size may take all the memory.",
    remove_when="A backend can size the states.",
)
def size_states(
    original: Callable[[Any, list[int]], list[int]], self: ExecutorBase, free_mems: list[int]
) -> list[int]:
    cache, device = self.cache_config, active.context().device
    if not cache.states_shapes:
        return original(self, free_mems)
    total = self._get_state_cache_mem()
    slot, spare = total // cache.num_state_caches, cache.num_state_caches - cache.max_batches
    room, batch = min(free_mems), cache.max_batches
    if is_default(batch):
        default = device.default_cache_bytes()
        if default and device.is_host:
            default //= self.world_size
        batch = max(1, min(batch, int(min(room * _SHARE_OF_STATES, default or room)) // slot - spare))
    if (batch + spare) * slot >= room:
        raise UnsupportedError(
            f"The recurrent states for a batch of {batch} take {(batch + spare) * slot >> 20} MiB on each "
            f"rank, but a rank has only {room >> 20} MiB free beside the weights. Lower `max_batch_size` or "
            "`prefix_cache_state_budget`, or free some memory."
        )
    if batch < cache.max_batches:
        logger.warning(
            "The batch is lowered from %d sequences to %d, because each has %d MiB of recurrent state. For a "
            "larger one, set `max_batch_size`.",
            cache.max_batches,
            batch,
            slot >> 20,
        )
        cache.num_state_caches = batch + spare
    return original(self, free_mems)


@pack.wrap(
    f"{_MODELS}.qwen3_next:Qwen3NextForCausalLM.load_weights",
    versions=_SINCE,
    feature=models_of("qwen3_next"),
    reason=_ROUNDS_NORMS,
    remove_when=_AGREES,
)
@pack.wrap(
    f"{_MODELS}.qwen3_5:Qwen3_5ForConditionalGeneration.load_weights",
    versions=_SINCE,
    feature=models_of("qwen3_5"),
    reason=_ROUNDS_NORMS,
    remove_when=_AGREES,
)
@pack.wrap(
    f"{_MODELS}.qwen3_5_moe:Qwen3_5MoeForConditionalGeneration.load_weights",
    versions=_SINCE,
    feature=models_of("qwen3_5_moe"),
    reason=_ROUNDS_NORMS,
    remove_when=_AGREES,
)
def hybrid_norm_weights(original: Callable[..., None], self: Any, weights: Any) -> None:
    from dlpatch.engines.shared.weights.layouts import with_wide_norms

    original(self, with_wide_norms(weights))


pack.watch(
    f"{_MODELS}.qwen3_next:Qwen3NextGatedDeltaNet.fix_query_key_value_ordering",
    versions=_SINCE,
    feature=models_of("qwen3_next"),
    reason="The layer gets a method that sorts the projections with fewer copies.",
)
pack.watch(
    f"{_MODELS}.qwen3_5_moe:Qwen3_5MoeTopKRouter.forward",
    versions=_SINCE,
    feature=models_of("qwen3_5_moe"),
    reason="The router gets a forward that runs on the kernels.",
)
