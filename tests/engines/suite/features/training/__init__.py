"""What a trainer asks of an engine: sleep, new weights and waking up.

`tests/engines/ENGINE_tests/training` spells these, with the offline API's object as first argument:
`sleep(engine, level)`, `wake(engine, tags)` and `update(engine, folder)`. It also has `arguments(level)`.
`Served` spells the same for a server.
"""

import shutil
import zlib
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.storage import cache_folder, content_key, stored
from tests.engines.harness.text import random_prompt

SHARED = random_prompt(290, "rollout")
PROMPTS = [SHARED + random_prompt(5, "rollout's end"), random_prompt(7, "rollout")]


def spelling(target):
    return import_module(f"tests.engines.{target.engine}_tests.training")


def options_for(target, family, dtype, level=2, arguments=None, **changes):
    options = situations.small_options(target, family, dtype, **changes)
    more = spelling(target).arguments(level) | (arguments or {})
    return replace(options, engine_arguments=options.engine_arguments | more)


def tensors_of(folder):
    from safetensors.torch import load_file

    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: x.clone() for file in files for name, x in load_file(file).items()}


def halves_of(folder):
    """Returns a checkpoint's tensors in two parts, as a trainer sends them in buckets."""
    tensors = list(tensors_of(folder).items())
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


def edited(model, name, edit):
    """Returns a copy of a checkpoint, with `edit(tensors)` in place of each file's tensors."""
    from safetensors.torch import load_file, save_file

    def write(folder):
        shutil.copytree(model, folder)
        for file in folder.glob("*.safetensors"):
            tensors = edit({key: x.clone() for key, x in load_file(file).items()})
            save_file(tensors, file, {"format": "pt"})

    return str(stored(cache_folder() / "models" / f"tiny-{content_key(name, model)}", write))


def trained(model):
    """Returns a checkpoint in which every float tensor differs, so that none can stay old unnoticed."""

    def step(name, x):
        is_float = x.is_floating_point() and x.element_size() > 1
        # ModelSlim's scales and offsets of inputs must agree among the layers that an engine fuses.
        is_float = is_float and not name.endswith(("input_scale", "input_offset"))
        return x * (0.75, 1.25)[zlib.crc32(name.encode()) % 2] if is_float else x

    return edited(model, "one step on", lambda tensors: {name: step(name, x) for name, x in tensors.items()})


def roll_out(engine, model, precision=None):
    """Compares with transformers. The prompts are the same each time, so a stale prefix would show."""
    answers = situations.answer(engine, PROMPTS, [8, 12], logprobs=3)
    compare.assert_all_greedy(model, answers, precision or engine.dtype)
