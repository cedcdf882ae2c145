"""Asks an engine about images, videos and sounds, and compares its answers with transformers'."""

import atexit
import json
import os
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np

from dlpatch.verify.tolerance import tolerance_for
from tests.engines.harness import media
from tests.engines.harness.checks import compare
from tests.engines.harness.checks.media_oracle import CORRECTIONS
from tests.engines.harness.checks.reference import log_softmax
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import ROOT, Remote
from tests.engines.harness.storage import cache_folder, content_key, stored

SAMPLING = Sampling(max_tokens=8, logprobs=3)


def tower_driver(engine: str):
    """Returns the engine's module that `harness.media` describes."""
    return import_module(f"tests.engines.{engine}_tests.towers.driver")


def in_layout_of(engine: str, folder: str) -> str:
    """Returns the checkpoint as that engine reads its tower."""
    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    return vars(tower_driver(engine)).get("LAYOUTS", {}).get(model_type, str)(folder)


def ask(engine, *questions):
    """Checks the offline engine's answers, and returns the steps that made them."""
    with engine.observed.watch() as steps:
        completions = engine.run(tower_driver(engine.driver.engine).ask, engine.model, questions, SAMPLING)
    assert_right(engine.model, questions, completions, engine.dtype)
    return steps


def assert_right(model, questions, completions, dtype):
    below, errors, answers = [], [], list(zip(questions, completions, strict=True))
    for question, completion in answers:
        assert len(completion.tokens) == SAMPLING.max_tokens, f"The answer ended early: {completion}"
        expected = logprobs(model, question, completion.tokens)
        below.extend(compare.shortfall(expected, completion.tokens))
        errors.extend(compare.logprob_errors(expected, completion))
    tolerance = tolerance_for(dtype, has_experts="num_experts" in Path(model, "config.json").read_text())
    tolerance = compare.by_whole_tokens(tolerance, len(below))
    if dtype != "float32" and (tolerance.logprob_problem(errors) or tolerance.token_problem(below)):
        # A tower whose attention is sharp, such as Gemma 4's, magnifies rounding in transformers too.
        tolerance = tolerance.widened(_own_errors(model, answers, dtype))
    problem = tolerance.logprob_problem(errors) or tolerance.token_problem(below)
    assert not problem, f"in {dtype}, {problem}"


def _own_errors(model, answers, dtype):
    """Returns the errors of transformers itself in that dtype, in the three best logprobs of each token."""
    errors = []
    for question, completion in answers:
        exact, rounded = (logprobs(model, question, completion.tokens, each) for each in ("float32", dtype))
        errors.extend(np.take_along_axis(rounded - exact, np.argsort(-exact)[:, :3], 1).flat)
    return errors


def prompt_of(model, question) -> list[int]:
    """Returns the tokens that transformers' processor makes."""
    return _stored("prompt", model, question).tolist()


def logprobs(model, question, answer, dtype="float32") -> np.ndarray:
    """Returns transformers' logprobs for each token of `answer`, after all that came before."""
    return log_softmax(_stored("logits", model, question, answer, dtype))


def transcript_logprobs(model, question, prompt, answer) -> np.ndarray:
    """Returns the same for an encoder-decoder, whose decoder begins with the tokens of `prompt`."""
    return log_softmax(_stored("transcript_logits", model, question, prompt, answer))


def _stored(method, model, question, *more):
    parts = [
        part.value if part.kind == "text" else np.asarray(part.value).tobytes() for part in question.parts
    ]
    key = content_key(
        _oracle_key(), method, model, *parts, *(np.shape(p.value) for p in question.parts), more
    )

    def write(path):
        if _oracle().process.poll() is not None:
            _oracle.cache_clear()
        np.save(path, _oracle().call(method, model, question, *more))

    return np.load(stored(cache_folder() / "answers" / f"{key}.npy", write))


@cache
def _oracle_key():
    sources = Path(__file__).with_name("media_oracle.py"), Path(media.__file__), CORRECTIONS
    return content_key(version("transformers"), *(source.read_bytes() for source in sources))


@cache
def _oracle():
    environment = {name: value for name, value in os.environ.items() if "DLPATCH" not in name}
    environment |= {"PYTHONPATH": str(ROOT), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"{__package__}.media_oracle"]
    oracle = Remote(command, environment | {"HF_HUB_OFFLINE": "1"}, is_engine=False)
    atexit.register(oracle.close)
    return oracle
