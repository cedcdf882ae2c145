"""Runs vLLM's generic KV connectors, and a user's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.vllm.pack import CONNECTORS, pack


@pack.wrap(
    "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.get_connector_class",
    versions=">=0.36",
    feature=CONNECTORS,
    reason="A connector expects one tensor for each layer, and hooks that only vLLM's own attention calls.",
    remove_when="A platform can describe its caches to connectors.",
)
def connectors_on_own_caches(original: Callable[..., type], *args: Any, **kwargs: Any) -> type:
    from dlpatch.engines.vllm.connectors.classes import fitted

    return fitted(original(*args, **kwargs))
