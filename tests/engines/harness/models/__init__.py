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
SMOLLM2_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
#: The families whose checkpoints the survey's builder makes: the architecture, and changes to its config.
SURVEYED = {
    "qwen3_next": ("Qwen3NextForCausalLM", {}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {}),
    "kimi_linear": ("KimiLinearForCausalLM", {}),
    # Some releases of transformers take this field for a bound on the time step.
    "nemotron_h": ("NemotronHForCausalLM", {"time_step_min": 1e-9}),
    "lfm2": ("Lfm2ForCausalLM", {}),
    "deepseek_v32": ("DeepseekV32ForCausalLM", {}),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", {}),
    "deepseek_v4": ("DeepseekV4ForCausalLM", {}),
    "gpt_oss": ("GptOssForCausalLM", {}),
    "gemma3": ("Gemma3ForCausalLM", {}),
    "gemma3n": ("Gemma3nForCausalLM", {}),
    "bloom": ("BloomForCausalLM", {}),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", {}),
    "qwen3_5_vision": ("Qwen3_5ForConditionalGeneration", {}),
    "kimi_k25": ("KimiK25ForConditionalGeneration", {"model_class": "Kimi_K25ForConditionalGeneration"}),
    "internvl": ("InternVLForConditionalGeneration", {}),
    "gemma3_vision": ("Gemma3ForConditionalGeneration", {}),
    "gemma4_vision": ("Gemma4ForConditionalGeneration", {}),
    "mistral3": ("Mistral3ForConditionalGeneration", {}),
    "glm4v": ("Glm4vForConditionalGeneration", {}),
    "qwen2_audio": ("Qwen2AudioForConditionalGeneration", {}),
    "qwen3_omni": ("Qwen3OmniMoeForConditionalGeneration", {}),
}


@cache
def checkpoint(name: str) -> str:
    """Returns the folder of "smollm2", or of a name in `SURVEYED`, `ARCHITECTURES` or `QUANTISED`."""
    if name in SURVEYED:
        from tests.engines.survey.models import tiny_checkpoint

        architecture, changes = SURVEYED[name]
        return tiny_checkpoint(architecture, **changes).folder
    if name == "smollm2":
        return download(SMOLLM2, SMOLLM2_FILES)
    from tests.engines.harness.models.architectures import ARCHITECTURES
    from tests.engines.harness.models.quantised import QUANTISED

    if name in ARCHITECTURES:
        return custom_checkpoint(name, *ARCHITECTURES[name]())
    family, _, dtype = name.partition(":")
    recipe = QUANTISED[family.removesuffix("_dequantised")]
    make = recipe if family in QUANTISED else recipe.dequantised
    return custom_checkpoint(name, *make(dtype or "float16"))


def custom_checkpoint(
    name: str, config: dict, weights: dict, files: dict | None = None, weights_file="model.safetensors"
) -> str:
    """Save numpy `weights` with the tiny tokenizer. `files` are further JSON files, by name.

    If one of them is an index, the weights go into the shards that it names.
    """
    from tests.engines.harness.models.storage_types import serialise
    from tests.engines.harness.models.tokenizer import tokenizer_files

    generation = {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    documents = {"config.json": config, "generation_config.json": generation} | tokenizer_files()
    contents = {file: json.dumps(data).encode() for file, data in (documents | (files or {})).items()}
    places = next((data["weight_map"] for file, data in (files or {}).items() if ".index." in file), {})
    shards = {}
    for tensor, array in weights.items():
        shards.setdefault(places.get(tensor, min(places.values(), default=weights_file)), {})[tensor] = array
    contents |= {file: serialise(arrays) for file, arrays in shards.items()}

    def write(folder):
        folder.mkdir()
        for file, data in contents.items():
            (folder / file).write_bytes(data)

    # Engines guess a chat template from words in the path, so the name is only hashed.
    return str(
        stored(cache_folder() / "models" / f"tiny-{content_key(name, *contents, *contents.values())}", write)
    )


def download(repository, files):
    """Fetches each file by name, since some mirrors cannot list a repository, and returns their folder.

    It runs in a child, because huggingface_hub reads its offline switch once.
    """
    script = (
        "import os, sys; from huggingface_hub import hf_hub_download\n"
        "paths = [hf_hub_download(sys.argv[1], name) for name in sys.argv[2:]]\n"
        "print(os.path.commonpath(paths))"
    )

    def write(note):
        output = subprocess.check_output([sys.executable, "-c", script, repository, *files])
        note.write_bytes(output.splitlines()[-1])

    note = cache_folder() / "downloads" / content_key(repository)
    if note.exists() and not all((Path(note.read_text()) / name).exists() for name in files):
        note.unlink()
    return stored(note, write).read_text()
