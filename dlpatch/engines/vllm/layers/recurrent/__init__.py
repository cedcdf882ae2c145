"""The rows of the binding table for layers with a recurrent state, and for the norms that follow them."""

from __future__ import annotations

from dlpatch.engines.shared.layers.binder import Binding
from dlpatch.engines.vllm import compat

__all__ = ["BINDINGS"]


def _bindings() -> tuple[Binding, ...]:
    from dlpatch.engines.vllm.layers.recurrent import convolution, delta, kimi, norms, own, scan

    return tuple(row for part in (delta, kimi, scan, convolution, norms, own) for row in part.BINDINGS)


# Older releases keep no states here, and have other layers.
BINDINGS = _bindings() if compat.has_cache_groups() else ()
