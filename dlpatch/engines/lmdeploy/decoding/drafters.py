"""Readies the models that lmdeploy loads beside the one that it serves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from dlpatch.engines.shared.quantised.matrix import fill_place, holds_place
from dlpatch.engines.shared.weights import marks

__all__ = ["is_drafter", "ready_for_load", "share_tables"]


def is_drafter(model: nn.Module) -> bool:
    return any(kind in type(model).__name__ for kind in ("MTP", "Eagle", "DFlash"))


def ready_for_load(model: nn.Module, is_quantised: bool) -> None:
    """Gives a float model the memory that it lacks beside a quantised one, and marks a drafter's tables."""
    for parameter in () if is_quantised else filter(holds_place, model.parameters()):
        fill_place(parameter)
    for _, _, table in _tables(model) if is_drafter(model) else ():
        if table is not None:
            marks.mark(table.weight)


def share_tables(drafter: nn.Module, model: Any) -> None:
    """Gives the drafter the model's embedding and head, wherever its checkpoint has none of its own."""
    for parent, name, table in list(_tables(drafter)):
        if table is None or marks.unwritten_part(table.weight) == "":
            setattr(parent, name, model.lm_head if name == "head" else model.get_input_embeddings())


def _tables(drafter: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for parent in drafter.modules():
        for name in ("embed_tokens", "head"):
            if hasattr(parent, name):
                yield parent, name, getattr(parent, name)
