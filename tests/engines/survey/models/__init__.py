"""A tiny random checkpoint of any architecture, and transformers' answers for it. Both are kept on disk."""

import atexit
import json
import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.engines.harness.checks.reference import log_softmax
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.models.tokenizer import SPECIAL_IDS, tokenizer_files
from tests.engines.harness.running.processes import ROOT, Remote
from tests.engines.harness.storage import cache_folder, content_key, stored
from tests.engines.survey.models.builder import CORRECTIONS
from tests.engines.survey.models.exceptions import RENAMED
from tests.engines.survey.models.exceptions.towers import PARTS
from tests.engines.survey.models.processors import PROCESSORS

HERE = Path(__file__).parent
FOLDER = cache_folder() / "survey"
_PROCESSOR_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    **dict.fromkeys(["boi_token", "image_start_token", "image_wrapper_token"], "<|vision_start|>"),
    **dict.fromkeys(["eoi_token", "image_end_token", "eof_token", "image_newline_token"], "<|vision_end|>"),
}


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    model_class: str  # in transformers

    @property
    def config(self) -> dict:
        return json.loads((Path(self.folder) / "config.json").read_text())

    @property
    def tensor_names(self) -> list[str]:
        from safetensors import safe_open

        with safe_open(f"{self.folder}/model.safetensors", "numpy") as file:
            return list(file.keys())

    def logprobs(self, prompt, answer) -> np.ndarray:
        """Returns transformers' float32 logprobs for each token of `answer`, after all that came before."""
        question = (self.folder, self.model_class, [*prompt, *answer[:-1]], len(prompt) - 1)

        def write(path):
            np.save(path, _call("logits", *question))

        key = content_key(_sources("builder.py", CORRECTIONS), *question)
        return log_softmax(np.load(stored(FOLDER / "answers" / f"{key}.npy", write)))


def tiny_checkpoint(architecture, model_class=None, has_weights=True, **changes) -> Checkpoint:
    """Returns the checkpoint, with `changes` to its config. Raises `EngineError` if it cannot be built."""
    model_class = model_class or architecture

    def write_config(path):
        path.write_text(_call("config", model_class))

    # In two steps, so that a change to the rules rebuilds only the checkpoints whose config it changes.
    key = content_key(_sources("shrinking.py", *sorted(HERE.glob("exceptions/*.py"))), model_class)
    config = json.loads(stored(FOLDER / "configs" / f"{key}.json", write_config).read_text())
    if processor := PROCESSORS.get(config["model_type"]):
        config = processor.changed_config(config)
    for part, fields in PARTS.get(config["model_type"], {}).items():
        config[part] |= fields
    config |= {"architectures": [architecture], **changes}
    tower = config.get("vision_config") or {}
    renamed = RENAMED.get(config["model_type"], {}) | RENAMED.get(tower.get("model_type"), {})
    files = _documents(config)

    def write(draft):
        if has_weights:
            _call("save", model_class, config, renamed, str(draft))
        else:
            draft.mkdir(exist_ok=True)
            save_file({}, draft / "model.safetensors")
        for name, content in files.items():
            (draft / name).write_text(json.dumps(content))

    # Engines guess a chat template from words in the path, so the name is only hashed.
    name = f"tiny-{content_key(_sources('weights.py'), files, renamed)}" + ("" if has_weights else "-empty")
    return Checkpoint(str(stored(FOLDER / "models" / name, write)), model_class)


def has_towers(config) -> bool:
    return "text_config" in config or "thinker_config" in config


def has_processor(config) -> bool:
    """Says whether the checkpoint's processor works, so that its tower can be tested."""
    return has_towers(config) and config["model_type"] in (*PROCESSORS, *ARCHITECTURES)


def _documents(config):
    """Returns the JSON files of a checkpoint, by name."""
    generation = {"bos_token_id": SPECIAL_IDS["<|endoftext|>"], "eos_token_id": SPECIAL_IDS["<|im_end|>"]}
    files = {"config.json": config | {"dtype": "bfloat16"}, "generation_config.json": generation}
    files |= tokenizer_files()
    if config["model_type"] in PROCESSORS:
        files |= PROCESSORS[config["model_type"]].files()
    elif has_towers(config) and config["model_type"] in ARCHITECTURES:
        files |= ARCHITECTURES[config["model_type"]]()[2]
    elif has_towers(config):
        # An engine may load the processor even to serve text. This gives it the defaults of its class.
        files["preprocessor_config.json"] = {}
        files["tokenizer_config.json"]["extra_special_tokens"] = _PROCESSOR_TOKENS
    return files


@cache
def _sources(*names):
    return content_key(version("transformers"), *((HERE / name).read_bytes() for name in names))


def _call(method, *arguments):
    if _builder().process.poll() is not None:
        _builder.cache_clear()
    return _builder().call(method, *arguments)


@cache
def _builder():
    environment = {name: value for name, value in os.environ.items() if "DLPATCH" not in name}
    environment |= {"PYTHONPATH": str(ROOT), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"{__package__}.builder"]
    builder = Remote(command, environment | {"HF_HUB_OFFLINE": "1"}, is_engine=False)
    atexit.register(builder.close)
    return builder
