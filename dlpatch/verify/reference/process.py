"""What transformers' process does: it scores the engine's own tokens, in float32 and in variations."""

from __future__ import annotations

import gc
import inspect
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dlpatch.vendors import registry
from dlpatch.verify.children import progress
from dlpatch.verify.model.checkpoint import Checkpoint
from dlpatch.verify.records import Answer, EngineRun, Expected, Reference, Scores
from dlpatch.verify.sketches import watch_layers
from dlpatch.verify.tolerance import WRONG_SCALE, Array, shortfalls

if TYPE_CHECKING:
    from dlpatch.verify.reference.loading import Loaded

__all__ = ["ReferenceJob", "hide_device_libraries", "run"]

# transformers imports these when they are installed. They may need a device, or another build of torch.
_HIDDEN_PACKAGES = ("torchvision", "torchaudio", "triton", "kernels")
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class ReferenceJob:
    model: Path
    run: EngineRun
    trust_remote_code: bool
    is_traced: bool


def hide_device_libraries() -> None:
    """Keeps transformers from importing any vendor's libraries in this process."""
    of_vendors = [library for name in registry.names() for library in registry.load(name).libraries]
    modules: dict[str, Any] = sys.modules
    modules.update({name: None for name in (*_HIDDEN_PACKAGES, *of_vendors) if name not in modules})


def run(job: ReferenceJob) -> Reference:
    hide_device_libraries()
    from dlpatch.verify.reference.variations import WideProducts

    answers = job.run.answers
    scorer = _Scorer(job, "float32")
    exact = [scorer.score(answer, nullcontext()) for answer in answers]
    scaled = [
        scorer.score_with_wrong_scales(answer) if situation.tests_scale else {}
        for situation in job.run.situations
        for answer in situation.answers
    ]
    if job.run.dtype != "float32":
        del scorer
        gc.collect()
        scorer = _Scorer(job, job.run.dtype)
    loaded = scorer.loaded
    loaded.rounding.is_on = True
    rounded = [scorer.score(answer, WideProducts()) for answer in answers]

    expected = map(Expected, exact, rounded, scaled)
    return Reference(
        expected={one.name: [next(expected) for _ in one.answers] for one in job.run.situations},
        precision="int8" if loaded.rounding.is_used else job.run.dtype,
        has_experts=any("expert" in name for name, _ in loaded.model.named_parameters()),
        stack=scorer.stack,
        notes=_notes(loaded, rounded, job.run.dtype),
    )


class _Scorer:
    """The model in one dtype."""

    def __init__(self, job: ReferenceJob, dtype: str) -> None:
        import torch

        from dlpatch.verify.reference.loading import load

        progress(f"running transformers in {dtype}")
        checkpoint = Checkpoint(job.model)
        self.loaded = load(checkpoint, getattr(torch, dtype), job.run.config_overrides, job.trust_remote_code)
        self.stack = "layers"
        self._sketches: dict[int, Array] = {}
        self._passes, self._last_line = 0, time.monotonic()
        if job.is_traced:
            watch_layers(self.loaded.model, checkpoint.layers, self._note_layer)

    def score(self, answer: Answer, variation: AbstractContextManager[Any]) -> Scores:
        import torch

        model, steps = self.loaded.model, len(answer.tokens)
        # An engine may pad its vocabulary. A token from the padding is as wrong as can be.
        size = model.get_input_embeddings().weight.shape[0]
        tokens = torch.tensor([answer.prompt + answer.tokens[:-1]]).clamp(0, size - 1)
        takes_count = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._sketches = {}
        with torch.inference_mode(), variation:
            output = model(
                input_ids=tokens, use_cache=False, **({"logits_to_keep": steps} if takes_count else {})
            )
        rows = output.logits[0, -steps:].double().log_softmax(-1).numpy()
        rows = np.pad(rows, ((0, 0), (0, 1)), constant_values=-np.inf)
        candidates = answer.candidates.clip(-1, rows.shape[1] - 1)
        layers = (
            np.stack([self._sketches[index] for index in sorted(self._sketches)]) if self._sketches else None
        )
        self._show_progress()
        return Scores(np.take_along_axis(rows, candidates, 1), shortfalls(rows, candidates[:, 0]), layers)

    def score_with_wrong_scales(self, answer: Answer) -> dict[str, Scores]:
        import torch

        from dlpatch.verify.reference.variations import ScaledAttention

        in_prompt = torch.arange(len(answer.prompt) + len(answer.tokens) - 1) < len(answer.prompt)
        return {
            phase: self.score(answer, ScaledAttention(torch.where(positions, WRONG_SCALE, 1.0)))
            for phase, positions in (("prefill", in_prompt), ("decode", ~in_prompt))
        }

    def _note_layer(self, stack: str, layer: int, sketch: Array) -> None:
        self.stack, self._sketches[layer] = stack, sketch[:, 0]

    def _show_progress(self) -> None:
        self._passes += 1
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            progress(f"transformers has made {self._passes} passes")


def _notes(loaded: Loaded, rounded: list[Scores], dtype: str) -> list[str]:
    notes = []
    if loaded.unused:
        notes.append(
            f"transformers does not use {len(loaded.unused)} of the tensors, such as {loaded.unused[0]}."
        )
    if loaded.unrounded:
        notes.append(
            f"transformers does not round the inputs of {len(loaded.unrounded)} int8 layers, such as "
            f"{loaded.unrounded[0]}."
        )
    if any(np.isnan(scores.logprobs).any() for scores in rounded):
        notes.append(f"This model overflows {dtype} in transformers too. Run it in bfloat16 or float32.")
    return notes
