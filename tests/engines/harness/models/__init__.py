"""Tiny random checkpoints of real architectures, and SmolLM2.

The files are written directly, in the form that published checkpoints have, so that transformers 4 and 5
read the same model. `reference` fails if transformers finds a weight missing or left over.
"""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.engines.harness.storage import cache_folder, content_key, stored

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def checkpoint(name: str) -> str:
    """The folder of "smollm2", a name in `features.FAMILIES`, or `NAME_dequantised` for a quantised one."""
    if name == "smollm2":
        return _download(SMOLLM2)
    from tests.engines.harness.models.architectures import ARCHITECTURES
    from tests.engines.harness.models.quantised import QUANTISED

    return custom_checkpoint(name, *(ARCHITECTURES | QUANTISED)[name]())


def custom_checkpoint(name: str, config: dict, weights: dict, files: dict | None = None) -> str:
    """Save numpy `weights` with the tiny tokenizer. `files` are further JSON files, by name."""
    from safetensors.numpy import save

    from tests.engines.harness.models.tokenizer import tokenizer_files

    generation = {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    documents = {"config.json": config, "generation_config.json": generation} | tokenizer_files()
    contents = {file: json.dumps(data).encode() for file, data in (documents | (files or {})).items()}
    contents["model.safetensors"] = save(weights, metadata={"format": "pt"})

    def write(folder):
        folder.mkdir()
        for file, data in contents.items():
            (folder / file).write_bytes(data)

    # Engines guess a chat template from words in the path, so the name is only hashed.
    return str(stored(cache_folder() / "models" / f"tiny-{content_key(name, *contents.values())}", write))


def _download(repository):
    """In a child, since huggingface_hub reads its offline switch once."""
    script = (
        "import sys; from huggingface_hub import snapshot_download\n"
        "print(snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.txt', '*.safetensors'],"
        " ignore_patterns=['*/*']))"
    )

    def write(note):
        done = subprocess.run([sys.executable, "-c", script, repository], stdout=subprocess.PIPE, check=True)
        note.write_bytes(done.stdout.splitlines()[-1])

    note = cache_folder() / "downloads" / content_key(repository)
    if note.exists() and not (Path(note.read_text()) / "model.safetensors").exists():
        note.unlink()
    return stored(note, write).read_text()
