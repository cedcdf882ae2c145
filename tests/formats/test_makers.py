"""The makers' own tools quantise tiny models. Our checkpoints, the oracle and the reader must agree."""

import json
import os
import shutil
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import safe_open

from tests.engines.harness.checks import reference
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import Recipe
from tests.engines.harness.models.storage_types import cast
from tests.engines.harness.running.network import STAY_LOCAL, enter_loopback_namespace
from tests.engines.harness.storage import cache_folder, content_key, stored
from tests.engines.harness.text import random_prompt
from tests.formats.test_reader import assert_read_as_by_the_oracle

pytestmark = pytest.mark.long

# What a tool notes about its own run.
NOTES = {"meta", "version", "observer"}


class Case(NamedTuple):
    recipe: Recipe
    unquantised: str
    ours: Path
    theirs: Path


def pytest_generate_tests(metafunc):
    os.environ.update(STAY_LOCAL)
    maker = import_module(f"tests.formats.makers.{metafunc.config.getoption('maker')}")
    cases = [pytest.param((maker, name), id=name) for name in maker.CASES]
    metafunc.parametrize("case", cases, indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def _offline():
    enter_loopback_namespace()


@pytest.fixture(scope="module")
def case(request):
    maker, name = request.param
    recipe, dtype = maker.CASES[name]
    config, weights = recipe.model()
    weights = {tensor: cast(weight, dtype) for tensor, weight in weights.items()}
    unquantised = custom_checkpoint("unquantised", config | {"torch_dtype": dtype}, weights)
    ours = Path(custom_checkpoint(name, *recipe(dtype)))

    def write(output):
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            # Some of the tools leave logs where they run.
            patch.chdir(scratch)
            maker.quantise(recipe, shutil.copytree(unquantised, Path(scratch, "model")), output)

    tool = request.config.getoption("maker").partition("_")[0]
    key = content_key(
        version(tool), Path(maker.__file__).read_bytes(), unquantised, recipe.format, recipe.plan
    )
    theirs = stored(cache_folder() / "made" / f"{name.replace(':', '-')}-{key}", write)
    return Case(recipe, unquantised, ours, theirs)


def tensors(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found |= {name: (path.name, part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    return found


def settings(folder):
    """Returns all that a checkpoint says of its quantisation, by the path of keys."""

    def flat(value, *path):
        if isinstance(value, dict) and value:
            return {k: v for key in value.keys() - NOTES for k, v in flat(value[key], *path, key).items()}
        return {"/".join(path): sorted(value) if isinstance(value, list) else value}

    files = {path.name: json.loads(path.read_text()) for path in folder.glob("quant*.json")}
    config = json.loads((folder / "config.json").read_text())
    if groups := config.get("quantization_config", {}).get("config_groups"):
        # Their names say nothing.
        config["quantization_config"]["config_groups"] = {str(g["targets"]): g for g in groups.values()}
    return flat(files | {key: config[key] for key in config if key.startswith("quant")})


def differences(ours, theirs):
    pairs = {key: (ours.get(key, "absent"), theirs.get(key, "absent")) for key in sorted(ours | theirs)}
    return [f"{key}: ours {a}, theirs {b}" for key, (a, b) in pairs.items() if a != b]


def test_our_tensors_have_the_same_files_names_dtypes_and_shapes(case):
    found = differences(tensors(case.ours), tensors(case.theirs))
    assert not found, "\n".join(found)


def test_our_settings_have_the_same_keys_and_values(case):
    found = differences(settings(case.ours), settings(case.theirs))
    assert not found, "\n".join(found)


def test_the_oracle_finds_the_unquantised_model_in_the_tools_checkpoint(case):
    """Rounding moves the tool's model about as far as it moves ours. A misread layout leaves only noise."""
    tokens = random_prompt(100, "makers")
    plain, ours, theirs = (
        reference.logprobs(str(folder), tokens[:1], tokens[1:])
        for folder in (case.unquantised, case.ours, case.theirs)
    )

    def distance(other):
        return np.median((np.exp(plain) * np.abs(plain - other)).sum(axis=1))

    unrelated = distance(np.roll(plain, 1, axis=0))
    assert distance(theirs) < min(3 * distance(ours), unrelated / 2)


def test_the_reader_finds_what_the_oracle_does_in_the_tools_checkpoint(case):
    assert_read_as_by_the_oracle(case.theirs)
