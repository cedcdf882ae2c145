"""The rows of the binding table for layers with a recurrent state, and for the norms that follow them."""

from __future__ import annotations

from dlpatch.engines.shared.layers.binder import Binding
from dlpatch.engines.vllm import compat

__all__ = ["BINDINGS"]


def _bindings() -> tuple[Binding, ...]:
    from dlpatch.engines.vllm.layers.recurrent import convolution, delta, norms, scan

    return (*delta.BINDINGS, *scan.BINDINGS, *convolution.BINDINGS, *norms.BINDINGS)


# The lean runner keeps no states, and its releases have other layers.
BINDINGS = _bindings() if compat.has_own_runner() else ()
