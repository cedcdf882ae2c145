"""Bad arguments of `dlpatch verify --model`, which are refused before any engine starts."""

import shutil

import pytest

from tests.engines.harness.models import checkpoint
from tests.support.processes import dlpatch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model m", "give both --engine and --model"),
        ("--layers 2", "give both --engine and --model"),
        ("-- --dtype float16", "give both --engine and --model"),
        ("--engine vllm folder", "does not take folder"),
        ("--engine vlm --model m", "did you mean vllm"),
        ("--engine vllm --model m --op linear", "not allowed with"),
        ("--engine sglang --model m", "Run `dlpatch install sglang`"),
        ("--engine vllm --model ./m -- --dtype float16", "There is no folder ./m"),
    ],
)
def test_bad_arguments_get_one_line(tmp_path, arguments, message):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    options = {"code": 2, "cwd": tmp_path, "XDG_CACHE_HOME": tmp_path}
    done = dlpatch("verify", "--vendor", "cpu", *arguments.split(), **options)
    assert not done.stdout and len(done.stderr.splitlines()) == 1 and message in done.stderr


@pytest.mark.torch
@pytest.mark.slow
def test_a_damaged_checkpoint_gets_the_readers_message(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    description = shutil.copytree(checkpoint("modelslim"), tmp_path / "m") / "quant_model_description.json"
    description.chmod(0o644)
    description.write_text(description.read_text().replace("W8A8_DYNAMIC", "W8A8"))
    options = {"code": 2, "cwd": tmp_path, "XDG_CACHE_HOME": tmp_path / "cache"}
    done = dlpatch("verify", "--vendor", "cpu", "--engine", "vllm", "--model", "./m", **options)
    (line,) = done.stderr.splitlines()
    assert "layer model.layers.0." in line and "disagrees with quant_model_description.json" in line
