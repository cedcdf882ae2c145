"""The pack that `verify` adds to every process of the engine. It patches only dlpatch, to see what runs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dlpatch.kernels import fallbacks
from dlpatch.packs.pack import Pack
from dlpatch.verify.engine.notes import PROBE_VARIABLE, Notes
from dlpatch.verify.sketches import watch_layers
from dlpatch.verify.tolerance import Array

_settings = json.loads(os.environ[PROBE_VARIABLE])
_notes = Notes(Path(_settings["notes"]))
_models: list[object] = []
_trials: list[object] = []

pack = Pack("dlpatch_verify", engine=_settings["engine"])
fallbacks.listeners.append(lambda: _notes.write("fallbacks", fallbacks.recorded()[-1]))


@pack.wrap("dlpatch.kernels.batch:Batch.__init__", reason="The steps show whether a situation happened.")
def note_steps(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not (self.static or _trials):
        lengths = zip(self.query_lens, self.kv_lens, strict=True)
        _notes.write("steps", [(int(total - new), int(new)) for new, total in lengths])


@pack.wrap("dlpatch.kernels.conformance.trial:Trial.run", reason="A trial's batches are no steps.")
def skip_trials(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    _trials.append(self)
    try:
        original(self, *args, **kwargs)
    finally:
        _trials.pop()


@pack.wrap(
    "dlpatch.kernels.decode_graphs:DecodeGraphs.__init__",
    reason="A replay leaves no other trace on the host.",
)
def note_replays(
    original: Callable[..., None], self: Any, forward: Any, new_graph: Callable[[], Any], **options: Any
) -> None:
    def new_noted_graph() -> Any:
        graph = new_graph()
        replay = graph.replay

        def noted_replay(batch: Any) -> None:
            _notes.write("replays", len(batch))
            replay(batch)

        graph.replay = noted_replay
        return graph

    original(self, forward, new_noted_graph, **options)


@pack.wrap(
    "dlpatch.engines.shared.layers.binder:bind_model",
    reason="It is where every engine hands over its loaded model, in the dtype that it really runs in.",
)
def note_model(
    original: Callable[..., Any],
    model: Any,
    bindings: Any,
    context: Any,
    dtype: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    outcomes = original(model, bindings, context, dtype, *args, **kwargs)
    # A second model is a drafter.
    if not _models:
        _models.append(model)
        vendor = context.vendor
        device = {
            "device": context.device.name(),
            "facts": dict(vendor.facts()),
            "caveats": [*vendor.caveats()],
        }
        dtype_name, has_graphs = str(dtype).removeprefix("torch."), context.capabilities.graphs
        _notes.write("model", {"dtype": dtype_name, "has_graphs": has_graphs, "device": device})
        if _settings["traced_layers"]:
            watch_layers(model, _settings["traced_layers"], _note_layer)
    return outcomes


def _note_layer(stack: str, layer: int, sketch: Array) -> None:
    from dlpatch.kernels.graph import refuse_capture

    refuse_capture("verify reads every layer's output")
    _notes.write_layer(layer, sketch)
