"""Knows whether a running model's weights are fit to answer with, through sleep and updates."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.resources.sleep import WEIGHTS, Sleeper
from dlpatch.engines.shared.weights import marks
from dlpatch.engines.shared.weights.check import WeightCheck
from dlpatch.kernels.layouts import restore_layouts

__all__ = ["LiveWeights", "make_writable"]

_MOST_NAMED = 4


def make_writable(context: Context) -> None:
    """Undoes what ties the weights to a layout or an address. Later steps rearrange and capture again."""
    context.device.synchronize()
    context.clear_graphs()
    restore_layouts()


class LiveWeights:
    """The weights of one rank's model. An update is any number of loads, and then `end_update`."""

    def __init__(self, model: torch.nn.Module, context: Context, sleeper: Sleeper) -> None:
        self._model, self._context, self._sleeper = model, context, sleeper
        #: The parameters that have lost their values, and that no update has filled since.
        self._empty: list[str] = []
        self._needs_marks = False
        self._damage: str | None = None
        self._has_loaded = self._has_failed = False

    def release(self, others: Iterable[Tensor] = (), *, discard: bool) -> None:
        """Frees the model's parameters and `others`. With `discard`, what a checkpoint fills is not kept."""
        if WEIGHTS in self._sleeper.asleep:
            return
        make_writable(self._context)
        lost = self._expected() if discard else {}
        if discard:
            self._empty, self._needs_marks = list(lost), True
        addresses = {x.untyped_storage().data_ptr() for x in lost.values()}
        self._sleeper.release(WEIGHTS, [*self._model.parameters(), *others], addresses)

    def restore(self) -> None:
        self._sleeper.restore(WEIGHTS)
        if self._needs_marks:
            self.forget()

    @torch.inference_mode()
    def forget(self) -> None:
        """Takes every parameter for empty, until an update has written all of it."""
        expected = self._expected()
        for parameter in expected.values():
            marks.mark(parameter)
        self._empty, self._needs_marks = list(expected), False

    def note_load(self, failure: str | None = None) -> None:
        """Notes a load that has reached the parameters. One that failed may have written any part of them."""
        self._has_loaded = True
        if failure:
            self._damage, self._has_failed = failure, True

    def end_update(self) -> None:
        if self._has_loaded and not self._has_failed:
            self._damage = None
        self._has_loaded = self._has_failed = False
        if self._empty:
            parameters = self._expected().items()
            self._empty = [name for name, x in parameters if marks.unwritten_part(x) is not None]

    def problem(self) -> str | None:
        """Returns why the weights would give wrong tokens, in whole sentences."""
        if self._damage:
            return (
                f"An update has failed and may have changed a part of the weights ({self._damage}). "
                "Send all weights again, in a new update."
            )
        if self._empty:
            rest = len(self._empty) - _MOST_NAMED
            names = ", ".join(self._empty[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
            return f"These parameters have no values: {names}. Send their weights, and end that update."
        return None

    def _expected(self) -> dict[str, Tensor]:
        check = WeightCheck.again(self._model)
        return {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if check.expects(name) and parameter.numel() and "lora_adapters." not in name
        }
