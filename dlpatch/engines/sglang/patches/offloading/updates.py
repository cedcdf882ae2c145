"""Patches that keep an update of the weights from being half applied in silence."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater"
_SERVES_ON = "After a load that has failed halfway, SGLang answers with a mixture of old and new weights."
_REFUSES = "SGLang refuses requests until its weights are whole."


@pack.wrap(f"{_UPDATER}.update_weights_from_tensor", reason=_SERVES_ON, remove_when=_REFUSES)
@pack.wrap(f"{_UPDATER}.load_weights_from_distributed", reason=_SERVES_ON, remove_when=_REFUSES)
@pack.wrap(f"{_UPDATER}.update_weights_from_ipc", reason=_SERVES_ON, remove_when=_REFUSES)
def note_failed_loads(
    original: Callable[..., tuple[bool, str]], self: WeightUpdater, *args: Any, **kwargs: Any
) -> tuple[bool, str]:
    from dlpatch.engines.sglang.memory import loads

    bypasses = kwargs.get("load_format") not in (None, "flattened_bucket")
    return loads.from_tensors(self, partial(original, self, *args, **kwargs), bypasses_loader=bypasses)


@pack.wrap(
    f"{_UPDATER}.update_weights_from_disk",
    reason="A checkpoint that lacks tensors leaves the old weights in their place, without a word.",
    remove_when="SGLang accounts for every tensor, and for every part of a parameter.",
)
def check_new_checkpoint(
    original: Callable[..., tuple[bool, str]], self: WeightUpdater, *args: Any, **kwargs: Any
) -> tuple[bool, str]:
    from dlpatch.engines.sglang.memory import loads

    update = partial(original, self, *args, **kwargs)
    # With a filter, SGLang itself loads only some experts again.
    return update() if kwargs.get("weight_name_filter") else loads.from_disk(self, update)
