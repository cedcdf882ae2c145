"""What the engine's process does: it starts the engine and puts it through the situations."""

from __future__ import annotations

import atexit
import importlib
from dataclasses import dataclass
from pathlib import Path

from dlpatch.errors import DlpatchError
from dlpatch.verify.children import progress
from dlpatch.verify.engine.interface import OfflineEngine
from dlpatch.verify.engine.notes import Notes
from dlpatch.verify.engine.situations import Situations
from dlpatch.verify.engine.text import text_for
from dlpatch.verify.model.checkpoint import Checkpoint, text_config
from dlpatch.verify.records import EngineRun
from dlpatch.verify.reference.architecture import check_architecture

__all__ = ["EngineJob", "run"]


@dataclass(frozen=True)
class EngineJob:
    engine: str
    model: Path
    options: list[str]
    notes: Path
    trust_remote_code: bool


def run(job: EngineJob) -> EngineRun:
    # The engine comes first, because its patches make transformers importable beside any torchvision.
    adapter = importlib.import_module(f"dlpatch.engines.{job.engine}.offline")
    config = Checkpoint(job.model).config
    # A start can take minutes, which would be lost if there were nothing to compare with.
    check_architecture(config, job.trust_remote_code)
    engine: OfflineEngine = adapter.Engine(str(job.model), job.options)
    # By then the answers are handed over, so a shutdown that fails or hangs cannot lose them.
    atexit.register(engine.stop)
    notes = Notes(job.notes)
    if not (models := notes.read("model")):
        raise DlpatchError(
            f"{job.engine} loaded no model on this host through dlpatch, so its steps cannot be watched. "
            "Run verify on a host that has one of its ranks, and leave dlpatch's own patches on."
        )
    progress(f"{job.engine} has started, in {models[0]['dtype']}")
    decoder = text_config(config) | text_config(engine.config_overrides)
    text = text_for(job.model, decoder.get("vocab_size", 256), job.trust_remote_code)
    window = decoder.get("sliding_window") if decoder.get("use_sliding_window", True) else None
    situations = list(Situations(engine, notes, text, window if isinstance(window, int) else None))
    fallbacks = list(dict.fromkeys((op, reason) for op, reason in notes.read_all("fallbacks")))
    return EngineRun(situations, models[0]["dtype"], models[0]["device"], fallbacks, engine.config_overrides)
