"""Bad arguments of `dlpatch verify --model`, which are refused before any engine starts."""

import pytest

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
