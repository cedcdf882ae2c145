"""Installing the backend that runs lmdeploy's layers on the op contracts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active

_SELECTOR = "lmdeploy.pytorch.backends.selector:_get_backend"
_FIXED_CHAIN = "The backend is chosen from a fixed chain of devices."


@pack.replace(_SELECTOR, versions=">=0.18", reason=_FIXED_CHAIN, remove_when="Backends can be registered.")
def select_backend() -> type:
    from dlpatch.engines.lmdeploy.backends.spec import SpecBackend

    return SpecBackend


@pack.replace(_SELECTOR, versions="<0.18", reason=_FIXED_CHAIN)
def select_builder_backend() -> type:
    from dlpatch.engines.lmdeploy.backends.builder import BuilderBackend

    return BuilderBackend


@pack.wrap(
    "lmdeploy.pytorch.engine.cache_engine:CacheEngine.allocate_caches",
    versions="<0.18",
    reason="Keys and values alternate block by block in one pool, and kernels need each to be contiguous.",
)
def contiguous_caches(
    original: Callable[..., Any],
    cls: type,
    num_blocks: int,
    model_config: Any,
    cache_config: Any,
    world_size: int,
    device: str,
) -> Any:
    # The pool is measured, and otherwise serves only features that are refused.
    pool, shapes = original(cls, num_blocks, model_config, cache_config, world_size, "meta")
    return pool, [cache.new_zeros(cache.shape, device=device) for cache in shapes]


@pack.build(
    "lmdeploy.pytorch.backends.default.rotary_embedding:_rotary_embedding_fwd",
    reason="It goes through torch.compile, which needs a C++ compiler or Triton, delays the start, and "
    "hides its ops from a graph.",
    remove_when="The default backend computes the angles eagerly.",
)
def eager_rotary_angles(original: Any) -> Any:
    return original.__wrapped__


@pack.wrap(
    "lmdeploy.pytorch.engine.logits_process:FusedLogitsProcessor.sampling",
    reason="On the host, torch's argmax is not vectorised, and takes a tenth of a small model's step.",
    remove_when="It is as fast as NumPy's.",
)
def fast_greedy_sampling(original: Callable[[Any, Any], Any], self: Any, logits: Any) -> Any:
    import torch

    # Older releases advance their grammars inside this method.
    if self.sampling_inputs.max_top_k == 1 and logits.is_cpu and not getattr(self, "guided_processors", None):
        return torch.from_numpy(logits.float().numpy().argmax(-1))
    return original(self, logits)


@pack.wrap(
    "lmdeploy.pytorch.engine.engine:Engine.from_pretrained",
    reason="A pipeline loads in one thread and runs in another. With both threads' helpers alive, GNU OpenMP "
    "sees more threads than cores, and puts them to sleep between any two ops.",
    remove_when="One thread loads and runs the model.",
)
def release_loading_threads(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    engine = original(*args, **kwargs)
    active.context().device.release_threads()
    return engine
