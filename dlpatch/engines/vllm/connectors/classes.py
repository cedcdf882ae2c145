"""Derives, from a connector's class, the one that runs on the caches of the vendor's kernels."""

from __future__ import annotations

from functools import cache

from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from dlpatch.engines.vllm.connectors.offloading import Offloading, SimpleOffloading
from dlpatch.engines.vllm.connectors.views import OnViews
from dlpatch.engines.vllm.disaggregation.connector import DlpatchConnector

__all__ = ["fitted"]


@cache
def fitted(kind: type) -> type:
    """The name stays, since vLLM's metrics go by it."""
    if issubclass(kind, DlpatchConnector | MultiConnector):
        return kind
    first = next((own for own in (Offloading, SimpleOffloading) if issubclass(kind, own.__mro__[1])), OnViews)
    return type(kind.__name__, (first, kind), {"__module__": kind.__module__})
