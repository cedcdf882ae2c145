"""Fetches vLLM's tests from its source distribution, and the models that they name."""

import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tests.engines.harness.models import checkpoint, download
from tests.engines.harness.storage import cache_folder, stored

GPT2 = "distilbert/distilgpt2"
GPT2_FILES = (
    "config.json",
    "merges.txt",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


@cache
def vllm_tests() -> Path:
    """Returns a folder that holds `tests`, and each model under its name on the hub."""
    folder = stored(cache_folder() / "upstream" / f"vllm-{version('vllm')}", _unpack_tests)
    models = {GPT2: download(GPT2, GPT2_FILES), "vllm/tiny-random-LlamaForCausalLM": checkpoint("smollm2")}
    for name, model in models.items():
        (link := folder / name).parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(model)
    return folder


def _unpack_tests(folder):
    from dlpatch.index.client import Index
    from dlpatch.index.settings import read_settings

    index, name = Index(read_settings()), f"vllm-{version('vllm')}"
    files = (
        file for url in index.settings.indexes for file in index.session.files(f"{url.rstrip('/')}/vllm/")
    )
    link = next(file for file in files if file.filename == f"{name}.tar.gz")
    with tempfile.TemporaryFile() as archive, index.session.get(link.url_without_fragment, {}) as response:
        archive.writelines(response.iter_bytes())
        archive.seek(0)
        with tarfile.open(fileobj=archive) as opened:
            tests = [member for member in opened if member.name.startswith(f"{name}/tests/")]
            opened.extractall(folder.parent, tests, filter="data")
