"""The rows of the binding table for indexers, and for latent attention over some positions only."""

from __future__ import annotations

from dlpatch.engines.shared.layers.binder import Binding
from dlpatch.engines.vllm import compat

__all__ = ["BINDINGS"]


def _bindings() -> tuple[Binding, ...]:
    from dlpatch.engines.vllm.layers.sparse import attention, indexer

    return (*indexer.BINDINGS, *attention.BINDINGS)


# Earlier releases have other layers, and no cache groups.
BINDINGS = _bindings() if compat.has_cache_groups() else ()
