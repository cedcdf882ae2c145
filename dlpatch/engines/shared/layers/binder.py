"""Walks a loaded model and puts each layer on the kernels, by an engine's table of bindings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.arguments import Constructor
from dlpatch.engines.shared.layers.interleaved import keep_gates_separate
from dlpatch.engines.shared.quantised.packing import Packing
from dlpatch.kernels import fallbacks

__all__ = [
    "Binding",
    "Layer",
    "PlainTorch",
    "bind_model",
    "exactly",
    "instance_of",
    "needs_no_kernel",
    "recording_arguments",
]


@dataclass(frozen=True)
class Layer:
    """One module of a model, with what a binding needs to choose its kernels."""

    module: Any
    name: str
    parent: Any
    dtype: torch.dtype
    context: Context


@dataclass(frozen=True)
class PlainTorch:
    """The outcome for a layer that keeps the engine's own forward. `dlpatch status` shows it."""

    #: The op that would have served the layer, or `fallbacks.LAYER` if there is none.
    op: str
    reason: str


@dataclass(frozen=True)
class Binding:
    """One row of an engine's table: which modules it takes, and what it does with them.

    `bind` returns None when the layer is on the kernels, and raises `UnsupportedError` if it cannot run.
    """

    matches: Callable[[Any], bool]
    bind: Callable[[Layer], PlainTorch | None]
    #: Whether `bind` has dealt with those of the module's children that match no row.
    covers_children: bool = False
    #: The constructors of the code that `bind` replaces, each with the arguments that `bind` knows.
    constructors: Sequence[Constructor] = ()


def instance_of(*classes: type) -> Callable[[Any], bool]:
    return lambda module: isinstance(module, classes)


def exactly(*classes: type) -> Callable[[Any], bool]:
    """Matches no subclass, because a subclass may compute something else."""
    return lambda module: type(module) in classes


def needs_no_kernel(*classes: type) -> Binding:
    """A row for layers that only look up, move or hold tensors."""
    return Binding(instance_of(*classes), lambda layer: None)


_TORCH_LAYERS = needs_no_kernel(
    torch.nn.Identity, torch.nn.Dropout, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.ModuleDict, Packing
)


@contextmanager
def recording_arguments(bindings: Sequence[Binding]) -> Iterator[None]:
    """Records what the table's constructors are given. Build the model inside it, before `bind_model`."""
    with ExitStack() as stack:
        for constructor in {constructor for row in bindings for constructor in row.constructors}:
            stack.enter_context(constructor.recording())
        yield


def bind_model(
    model: torch.nn.Module, bindings: Sequence[Binding], context: Context, dtype: torch.dtype
) -> dict[str, PlainTorch | None]:
    """Binds each module by the first row that matches it, and returns each layer's outcome by name.

    A module that matches no row is a fallback, unless it only holds other modules. Every fallback is
    recorded. A module that several layers share is bound once. A layer that was built with an argument
    that its row does not know is refused.
    """
    outcomes: dict[str, PlainTorch | None] = {}
    visited: set[torch.nn.Module] = set()

    def visit(layer: Layer, is_covered: bool) -> None:
        visited.add(layer.module)
        binding = next((row for row in (*bindings, _TORCH_LAYERS) if row.matches(layer.module)), None)
        if binding is not None:
            for constructor in binding.constructors:
                constructor.check(layer.module, layer.name)
            outcomes[layer.name] = binding.bind(layer)
        elif not is_covered and not _is_container(layer.module):
            outcomes[layer.name] = PlainTorch(fallbacks.LAYER, f"{type(layer.module).__name__} has no op")
        for name, child in list(layer.module.named_children()):
            if child not in visited:
                inner = Layer(child, f"{layer.name}.{name}".lstrip("."), layer.module, dtype, context)
                visit(inner, binding is not None and binding.covers_children)

    visit(Layer(model, "", None, dtype, context), False)
    keep_gates_separate(model)
    for outcome in filter(None, outcomes.values()):
        fallbacks.record_engine_code(outcome.op, outcome.reason)
    return outcomes


def _is_container(module: torch.nn.Module) -> bool:
    return any(True for _ in module.children()) and not any(True for _ in module.parameters(recurse=False))
