"""Installs the backend that runs lmdeploy's layers on the kernels, and fits the cache to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase

_SELECTOR = "lmdeploy.pytorch.backends.selector:_get_backend"
_FIXED_LIST = "lmdeploy chooses its backend from a fixed list of devices."


@pack.replace(
    _SELECTOR,
    independent="It only chooses by the device.",
    versions=">=0.18",
    reason=_FIXED_LIST,
    remove_when="Backends can be registered.",
)
def select_backend() -> type:
    from dlpatch.engines.lmdeploy.backends.spec import SpecBackend

    return SpecBackend


@pack.replace(
    _SELECTOR,
    independent="It only chooses by the device.",
    versions="<0.18",
    reason=_FIXED_LIST,
    remove_when="lmdeploy 0.17 is no longer supported.",
)
def select_builder_backend() -> type:
    from dlpatch.engines.lmdeploy.backends.builder import BuilderBackend

    return BuilderBackend


@pack.wrap(
    "lmdeploy.pytorch.engine.cache_engine:CacheEngine.allocate_caches",
    versions="<0.18",
    reason="Keys and values alternate block by block in one pool, and kernels need each to be contiguous.",
    remove_when="lmdeploy 0.17 is no longer supported.",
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
    # The engine only measures the pool. The features that would read it are refused.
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
    "lmdeploy.pytorch.engine.executor.base:ExecutorBase._adjust_block_size",
    reason="Wide heads get blocks of 32 for the sake of Triton kernels, whatever the vendor's kernels take.",
    remove_when="The executor asks the backend for its block sizes.",
)
def keep_block_size(original: Callable[[Any], None], self: ExecutorBase) -> None:
    if compat.OWN_CACHE_RULES.read(self.model_config):
        original(self)
