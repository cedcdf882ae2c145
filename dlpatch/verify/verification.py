"""Runs the engine and then transformers, judges the answers, and looks for the cause if they are wrong."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dlpatch import env
from dlpatch.base.cache_dir import cache_folder
from dlpatch.base.versions import installed_version
from dlpatch.env import logger
from dlpatch.errors import DlpatchError
from dlpatch.packs import registry
from dlpatch.runtime.children.state import SITE_FOLDER
from dlpatch.vendors.cpu import host
from dlpatch.vendors.interface import Vendor
from dlpatch.verify import children
from dlpatch.verify.engine.notes import PROBE_VARIABLE, Notes
from dlpatch.verify.engine.process import EngineJob
from dlpatch.verify.judge import Judgement, judge
from dlpatch.verify.locate import first_different_layer
from dlpatch.verify.model.checkpoint import Checkpoint, read_header
from dlpatch.verify.model.obtain import obtain
from dlpatch.verify.records import GRAPHS, EngineRun, Reference
from dlpatch.verify.reference.process import ReferenceJob
from dlpatch.verify.tolerance import WRONG_SCALE

__all__ = ["Difference", "Question", "verify_model"]

# The model is a folder by then, so neither side has a reason to reach out.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


@dataclass(frozen=True)
class Question:
    engine: str
    model: str
    layers: int | None
    engine_options: list[str]
    vendor: Vendor
    #: The environment of a patched process.
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Difference:
    """Where a wrong run first differs. Its fields are keys of `--json`."""

    #: What was found, in sentences.
    detail: str
    #: The index and the name of the decoder layer.
    layer: int | None = None
    layer_name: str | None = None
    #: The first kernel that differed from its reference, the module that called it, and its saved call.
    op: str | None = None
    op_module: str | None = None
    saved_call: str | None = None


def verify_model(question: Question) -> dict[str, Any]:
    """Returns the data of `--json`. Raises `DlpatchError` if the model could not be run and compared."""
    shared = _shared_options(question.engine_options)
    # A cut model can be too large for a temporary folder in memory.
    with _scratch() as scratch:
        checkpoint, all_layers = obtain(
            question.model,
            question.layers,
            Path(scratch, "model"),
            shared.revision,
            shared.trust_remote_code,
            partial(_count_weights, Path(scratch)),
        )
        quantisation = checkpoint.quantisation  # it reads the folder, which may be in `scratch`
        logs = Path(tempfile.mkdtemp(prefix="dlpatch-verify-"))
        sides = _Sides(question, checkpoint, shared.trust_remote_code, Path(scratch), logs)
        logger.info("starting %s", question.engine)
        run, reference, _ = sides.run(is_traced=False)
        judgement = judge(run, reference)
        difference = None if judgement.passed else sides.find_difference(run)
    if judgement.passed:
        shutil.rmtree(logs)
    vendor = question.vendor
    libraries = ("dlpatch", question.engine, "transformers", "torch", *vendor.libraries)
    return {
        "engine": question.engine,
        "engine_options": question.engine_options,
        "model": question.model,
        "layers": checkpoint.layers,
        "model_layers": all_layers,
        "dtype": run.dtype,
        "quantisation": quantisation,
        "vendor": vendor.name,
        **run.device,
        "versions": {name: installed_version(name) or "unknown" for name in libraries}
        | {"python": platform.python_version()},
        "machine": platform.machine(),
        "packs": [
            pack.name for pack in registry.packs(question.engine) if not registry.is_built_in(pack.module)
        ],
        "situations": [asdict(result) for result in judgement.situations],
        "attention_scale": asdict(judgement.scale) | {"passed": not judgement.scale.is_wrong},
        "fallbacks": [{"op": op, "reason": reason} for op, reason in run.fallbacks],
        "notes": reference.notes + _scale_notes(judgement),
        "first_difference": difference and asdict(difference),
        "logs": None if judgement.passed else str(logs),
        "passed": judgement.passed,
    }


class _Sides:
    """The engine and transformers, which run one after the other."""

    def __init__(
        self, question: Question, checkpoint: Checkpoint, trust_remote_code: bool, scratch: Path, logs: Path
    ) -> None:
        self._question, self._checkpoint, self._trust_remote_code = question, checkpoint, trust_remote_code
        self._scratch, self._logs = scratch, logs

    def run(self, is_traced: bool) -> tuple[EngineRun, Reference, Notes]:
        engine, model, suffix = self._question.engine, self._checkpoint.folder, "-traced" if is_traced else ""
        notes = self._scratch / f"notes{suffix}"
        notes.mkdir()
        run = children.call(
            "dlpatch.verify.engine.process:run",
            EngineJob(engine, model, self._question.engine_options, notes, self._trust_remote_code),
            title=engine,
            log=self._logs / f"{engine}{suffix}.log",
            environment=self._engine_environment(notes, is_traced),
            patched=True,
        )
        reference = children.call(
            "dlpatch.verify.reference.process:run",
            ReferenceJob(model, run, self._trust_remote_code, is_traced),
            title="transformers",
            log=self._logs / f"transformers{suffix}.log",
            environment=_reference_environment(),
            patched=False,
        )
        return run, reference, Notes(notes)

    def find_difference(self, first_run: EngineRun) -> Difference:
        """Runs both sides again, with each layer's output recorded and each kernel beside its reference."""
        logger.info("the answers are wrong; starting %s again to find the first layer", self._question.engine)
        try:
            run, reference, notes = self.run(is_traced=True)
        except DlpatchError as error:
            return Difference(
                f"The run that looks for the first layer failed. {error}", **self._wrong_kernel()
            )
        kernel = self._wrong_kernel()
        if judge(run, reference).passed:
            had_graphs = any(one.happened for one in first_run.situations if one.name == GRAPHS)
            cause = "lies in the decode graphs, or comes and goes" if had_graphs else "comes and goes"
            return Difference(f"A second run, without graphs, was right. So the fault {cause}.", **kernel)
        rows = notes.read_layers(self._checkpoint.layers)
        if rows is None or reference.expected[run.situations[0].name][0].exact.layers is None:
            return Difference(
                "This model has no list of decoder layers whose outputs could be read.", **kernel
            )
        found = first_different_layer(run, reference, rows)
        if found is None:
            return Difference(
                "No decoder layer differs by more than rounding. Look at what follows them: the last norm, "
                "the output head and the sampler.",
                **kernel,
            )
        name = f"{reference.stack}.{found.layer}"
        return Difference(
            f"The first layer that differs is {name}: {found.detail}.", found.layer, name, **kernel
        )

    def _wrong_kernel(self) -> dict[str, Any]:
        for path in sorted(self._logs.glob("*.safetensors")):
            call = json.loads(read_header(path)[1]["dlpatch"])
            return {"op": call["op"], "op_module": call["label"], "saved_call": str(path)}
        return {}

    def _engine_environment(self, notes: Path, is_traced: bool) -> dict[str, str]:
        probe = {
            "engine": self._question.engine,
            "notes": str(notes),
            "traced_layers": self._checkpoint.layers if is_traced else 0,
        }
        return {
            **_OFFLINE,
            # A wrong kernel must reach the model, so that the report can name its layer.
            env.TRIAL.name: env.TRIAL.value() or "warn",
            **self._question.environment,
            env.PACKS.name: ",".join([*env.PACKS.items(), "dlpatch.verify.engine.probe"]),
            PROBE_VARIABLE: json.dumps(probe),
            **({env.COMPARE.name: str(self._logs)} if is_traced else {}),
        }


def _count_weights(scratch: Path, checkpoint: Checkpoint) -> int:
    """Also refuses a damaged checkpoint before an engine starts. The reader needs torch, and so a process."""
    if checkpoint.description is None:
        return checkpoint.count_weights()
    count: int = children.call(
        "dlpatch.verify.reference.weights:count_weights",
        checkpoint.folder,
        title="the checkpoint's reader",
        log=scratch / "reader.log",
        environment=_reference_environment(),
        patched=False,
    )
    return count


def _reference_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if "DLPATCH_" not in name}
    paths = [
        path for path in inherited.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", SITE_FOLDER)
    ]
    return {
        # torch counts the host's cores, whatever share of them a container has.
        "OMP_NUM_THREADS": str(host.physical_cores()),
        **_OFFLINE,
        **inherited,
        "PYTHONPATH": os.pathsep.join(paths),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "USE_HUB_KERNELS": "0",
    }


def _shared_options(engine_options: Sequence[str]) -> argparse.Namespace:
    """Reads the options that concern transformers too. All engines spell them alike."""
    parser = argparse.ArgumentParser(prog="dlpatch verify", add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    parser.add_argument("--trust-remote-code", "--trust_remote_code", action="store_true")
    return parser.parse_known_args(engine_options)[0]


def _scratch() -> tempfile.TemporaryDirectory[str]:
    try:
        cache_folder("verify").mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=cache_folder("verify").absolute())
    except OSError:
        return tempfile.TemporaryDirectory(prefix="dlpatch-model-")


def _scale_notes(judgement: Judgement) -> list[str]:
    if judgement.scale.limit < WRONG_SCALE - 1 or not judgement.passed:
        return []
    return [
        "Rounding moves this model's logprobs so much more than the attention scale does that a 2% error "
        "in it could pass. Verify in a more exact dtype to rule it out."
    ]
