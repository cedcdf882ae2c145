"""What transformers computes, in float32 unless told otherwise. Answers are kept on disk."""

import atexit
import os
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tests.engines.harness.running.processes import ROOT, Remote
from tests.engines.harness.storage import cache_folder, content_key, stored


def logits(model, prompt, answer, dtype="float32", attention_scale=1.0) -> np.ndarray:
    """Returns one row for each token of `answer`: the logits after all that came before it."""
    question = (model, [*prompt, *answer[:-1]], len(prompt) - 1)
    key = content_key(_oracle_key(), *question, dtype, attention_scale)

    def write(path):
        np.save(path, _oracle().call("logits", *question, dtype, attention_scale))

    return np.load(stored(cache_folder() / "answers" / f"{key}.npy", write))


def logprobs(model, prompt, answer, **options) -> np.ndarray:
    return log_softmax(logits(model, prompt, answer, **options))


def pooled(model, tokens) -> np.ndarray:
    """Returns a classifier's logits, or else the last hidden state of each token."""
    return _oracle().call("pooled", model, tokens)


def input_ranges(model, tokens) -> dict[str, tuple[float, float]]:
    """Returns the lowest and the highest input of each linear layer."""
    return _oracle().call("input_ranges", model, tokens)


def log_softmax(rows):
    shifted = rows.astype(np.float64) - rows.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def greedy(model, prompt, count) -> list[int]:
    answer = []
    for _ in range(count):
        answer.append(int(logits(model, [*prompt, *answer], [0])[0].argmax()))
    return answer


@cache
def _oracle_key():
    sources = [
        "oracle.py",
        "quantised_model.py",
        *(f"../models/quantised/{name}.py" for name in ("arithmetic", "int8_cache")),
    ]
    return content_key(version("transformers"), *((Path(__file__).parent / s).read_bytes() for s in sources))


@cache
def _oracle():
    environment = {name: value for name, value in os.environ.items() if "DLPATCH" not in name}
    environment |= {"PYTHONPATH": str(ROOT), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"{__package__}.oracle"]
    oracle = Remote(command, environment | {"HF_HUB_OFFLINE": "1"}, is_engine=False)
    atexit.register(oracle.close)
    return oracle
